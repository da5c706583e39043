"""Training terms as single tokens. Start at `pipeline.py`, which runs the steps in order."""
