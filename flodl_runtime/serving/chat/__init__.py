"""Chats in each model's own format: tools and reasoning, into a prompt and out of an answer."""
