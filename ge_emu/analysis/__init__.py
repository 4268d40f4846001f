"""Finding where a chip's arithmetic breaks a model, and what fixes it."""
