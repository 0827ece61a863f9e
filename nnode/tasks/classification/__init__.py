"""`task: classification`: labels from the other columns of a table, or from images."""
