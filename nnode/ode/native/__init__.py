"""Machine code from plain Python: C structures with compiled methods, vector kernels and their cache."""
