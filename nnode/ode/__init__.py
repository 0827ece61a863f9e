"""The ODE solver. It is usable without the rest of nnode."""
