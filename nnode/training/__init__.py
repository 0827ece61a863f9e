"""The trainer. `plan` divides the steps into phases, `loop` runs them, and `phase` takes their steps."""
