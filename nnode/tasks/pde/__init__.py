"""`task: pde`: solve a differential equation with a network, by its residual (PINN) or energy (Deep Ritz).

In the order of the work: `problem` turns the settings into `terms` on the subdomains of `geometry`, and has
them traced, checked and scaled. `solution` evaluates a term on the `network`, whose derivatives come from
`jets`. The training stage is `collocation` for a residual and `ritz` for an energy. `task` joins these.
"""
