"""Initialisers: ways to choose the input embedding from which a new term starts."""
