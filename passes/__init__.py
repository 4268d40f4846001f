"""The chip's and the host's passes, one in each file. pipeline.py puts them in order."""
