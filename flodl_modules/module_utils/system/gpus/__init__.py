"""Finding GPUs, vendor by vendor."""
