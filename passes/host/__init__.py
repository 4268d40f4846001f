"""How this machine runs a compiled graph. Nothing here changes a bit of a result."""
