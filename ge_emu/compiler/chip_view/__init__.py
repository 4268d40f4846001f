"""A compiled graph as the chip would see it: its kernels, their time, and their memory."""
