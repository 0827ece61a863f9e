"""`task: regression`: numbers from the other columns of a table."""
