"""What a release is made of: its folder, its Python environment and its weights."""
