"""Whether the outputs are good."""
