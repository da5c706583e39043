"""What a pack saves and costs: while it is built, and on new text before it ships."""
