"""Storage formats, and the TransData between them."""
