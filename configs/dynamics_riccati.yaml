# A universal system with no network: each rate is a quadratic of the state.
task: dynamics
data: {file: "builtin:pendulum", time: t, outputs: [angle, velocity]}
model: {kind: riccati, states: 3}
