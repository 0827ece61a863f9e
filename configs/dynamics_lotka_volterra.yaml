# A universal system with no network: z' = z(λ + Az), read out by an affine map.
task: dynamics
data: {file: "builtin:pendulum", time: t, outputs: [angle, velocity]}
model: {kind: lotka_volterra, states: 3}
