"""`task: steady_states`: the number, places and stability of a system's steady states."""
