"""Adapters for a whole model: PEFT folders, and adapters that join a checkpoint as it is loaded."""
