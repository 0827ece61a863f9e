# A latent ODE reads the first 20 points of a spiral, each at its own time, and continues it.
task: dynamics
data: {file: "builtin:spirals", group: spiral, time: t, outputs: [x, y], warmup: 20}
model: {kind: latent_ode}
