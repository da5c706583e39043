"""Training for an encoder: a masked model, a sentence encoder, or an encoder-decoder."""
