"""Golden images: what a bake leaves on a builder, what sealing takes away, and what a clone does at boot."""
