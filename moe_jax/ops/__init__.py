"""Public operations: they check arguments and choose an implementation."""
