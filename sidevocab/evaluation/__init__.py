"""Measuring what a pack saves and costs on new text, and checking whether it should ship."""
