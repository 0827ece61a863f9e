"""A density for the rows of a table, as a continuous normalising flow."""
