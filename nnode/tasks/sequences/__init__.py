"""`task: sequences`: a label or a number for each record of a long table."""
