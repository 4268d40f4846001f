"""Which nodes the chip runs as one kernel."""
