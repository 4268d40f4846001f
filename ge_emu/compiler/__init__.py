"""Options in, compiled model out."""
