"""Rounds routed experts to int4 so that they err least on the inputs that a sample text gives."""
