"""Writes a decoder as a checkpoint, and puts it in a folder safely."""
