"""DVPP's video: the decoder (VDEC) and the encoder (VENC), for H.264 and H.265."""
