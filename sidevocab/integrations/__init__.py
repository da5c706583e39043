"""Making transformers, peft, trl and sentence-transformers work with a wrapped model."""
