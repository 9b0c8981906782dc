"""One stage of a language model."""
