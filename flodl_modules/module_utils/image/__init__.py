"""Golden images: what a bake leaves on a builder, what sealing takes away, and what a clone does at boot.

An image holds a host folder for each variant, and a manifest with placeholders. A clone's boot fills them in
and writes an ordinary release, so no agent knows of images.
"""
