"""The tensors of every kernel, in the files that a card writes."""
