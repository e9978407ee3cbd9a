"""Races an op against the device's limits and against plain JAX, in this process."""
