"""Feedforward, residual and Neural ODE models on one trainer and one solver."""
