"""The models of dynamics. Each is a `System`: a vector field, an observation map and the effect of a dose."""
