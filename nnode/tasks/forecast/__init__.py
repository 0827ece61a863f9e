"""`task: forecast`: the next rows of a series, from its past."""
