"""Configs: YAML with line numbers, and the settings classes that validate it. Nothing here imports torch."""
