"""`task: stopping`: when to stop a random process so that the expected reward is greatest."""
