"""The generic family: decoder-only and embedding models, in transformers' layers. No file names a type."""

import os

# transformers would otherwise fetch kernels from the hub, and run them.
os.environ["USE_HUB_KERNELS"] = "NO"
