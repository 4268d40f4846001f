"""What happens at each layer, on one input."""
