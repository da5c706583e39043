"""Measuring a pack against its base. `evaluate`, `build` and `export` all use these measures."""
