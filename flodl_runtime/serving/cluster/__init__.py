"""One pipeline's nodes: which are connected, which serves which layers, and how they link up."""
