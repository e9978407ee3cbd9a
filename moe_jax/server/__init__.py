"""OpenAI's HTTP API over an engine. All but `settings` and `listening` need the `serve` extra."""
