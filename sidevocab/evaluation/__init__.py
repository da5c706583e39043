"""What a pack saves and costs."""
