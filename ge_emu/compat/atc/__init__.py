"""ATC's command line, on the options of `compile`."""
