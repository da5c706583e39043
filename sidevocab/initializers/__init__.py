"""Where the rows of new terms start."""
