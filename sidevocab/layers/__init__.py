"""The side table, its adapter and the side head: as they are trained, and as they are run."""
