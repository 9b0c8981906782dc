"""Which version came up last, and which one a running job keeps."""
