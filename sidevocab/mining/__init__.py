"""Choosing terms by the tokens that they save against what they cost."""
