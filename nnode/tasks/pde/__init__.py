"""Differential equations solved by a network: by their residual (PINN) or their energy (Deep Ritz)."""
