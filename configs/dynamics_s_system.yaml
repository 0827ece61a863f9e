# A universal system with no network: each rate is a difference of two power laws.
task: dynamics
data: {file: "builtin:pendulum", time: t, outputs: [angle, velocity]}
model: {kind: s_system, states: 3}
