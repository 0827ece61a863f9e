"""Images as the inputs of a classifier."""
