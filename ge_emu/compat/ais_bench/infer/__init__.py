"""Named as in ais_bench, so that an import needs only a prefix."""
