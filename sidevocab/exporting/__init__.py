"""A pack and its base as one ordinary checkpoint, for places where sidevocab is not installed."""
