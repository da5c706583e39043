"""Running a wrapped model: generating text and filling masks."""
