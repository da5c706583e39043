"""Everything that sidevocab knows about transformers models and their quirks."""
