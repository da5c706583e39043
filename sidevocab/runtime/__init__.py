"""The packs that are loaded on a model, and which of them a call uses."""
