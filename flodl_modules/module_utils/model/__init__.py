"""What a language model is made of and what it costs, from its config alone. No torch."""
