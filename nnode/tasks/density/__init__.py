"""`task: density`: the joint density of a table's columns, as a continuous normalising flow."""
