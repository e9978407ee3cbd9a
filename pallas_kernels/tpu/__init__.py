"""Mosaic TPU kernels. Private: arrays in, arrays out."""
