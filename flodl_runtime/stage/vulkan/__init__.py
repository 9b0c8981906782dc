"""The Vulkan backend: weights in a device's memory, and ggml's graphs over them."""
