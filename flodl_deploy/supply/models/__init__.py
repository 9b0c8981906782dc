"""A model, from the hub or a folder, cut into units."""
