"""A decoder on a mesh, or with its experts on devices of their own."""
