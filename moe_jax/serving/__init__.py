"""Text generation over a paged cache. It imports nothing, so that `options` needs no Flax."""
