"""What everything else is written in: op definitions, tensors, nodes, numerics and chips."""
