"""One pipeline's requests: the queue, each step's batch, the KV cache's blocks and speculative decoding."""
