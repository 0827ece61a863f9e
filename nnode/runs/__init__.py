"""From a config to a run folder, and what can be done with one. Importing this imports no torch."""
