"""Each model's format for tool calls and reasoning: how to write it in a prompt and parse it in an answer."""
