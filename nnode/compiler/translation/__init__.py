"""Translates the trace of a call on a whole batch into a graph for one row."""
