"""Text to token ids and back: the tokenizer, chat templates and streaming decode."""
