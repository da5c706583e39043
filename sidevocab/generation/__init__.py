"""From a prompt to text: logits processors, speculative decoding and continuous batching."""
