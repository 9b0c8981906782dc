"""The control node's part in baking an image."""
