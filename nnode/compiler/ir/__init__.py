"""The intermediate representation: a graph of vector operations on one row, and its derivatives."""
