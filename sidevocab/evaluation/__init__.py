"""What a pack saves and costs on new text, and whether it should ship."""
