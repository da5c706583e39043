"""Training the side weights, with the frozen base as their teacher."""
