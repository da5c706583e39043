"""Writing a pack and its base as one ordinary checkpoint, which loads without sidevocab."""
