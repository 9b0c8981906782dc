"""GGUF files, presented as a checkpoint of transformers: its small files, and its names for the tensors."""
