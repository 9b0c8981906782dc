"""The generic family: any decoder-only model, in transformers' own layers. No file here names a type."""

import os

# transformers would otherwise fetch kernels from the hub, and run them.
os.environ["USE_HUB_KERNELS"] = "NO"
