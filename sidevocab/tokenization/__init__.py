"""Finding terms among base tokens, and the transformers tokenizer that merges them."""
