"""Number formats. Only `packed` imports torch, so that packing a file takes little time and memory."""
