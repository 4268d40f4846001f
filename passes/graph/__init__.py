"""Passes that change the graph ahead of the choice of dtypes, and so may change numbers."""
