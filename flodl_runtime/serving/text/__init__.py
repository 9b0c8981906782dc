"""Text and tokens: the tokenizer, streamed decoding, and the grammars that constrain an answer."""
