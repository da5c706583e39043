"""`build` and `mend`: training a pack, with the frozen base as its teacher."""
