"""Its Python interface."""
