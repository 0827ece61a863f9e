"""Models of a system that moves in time, fitted to records of it and scored by simulation."""
