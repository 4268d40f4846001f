"""The precision modes: each node's dtype, and the Casts between nodes."""
