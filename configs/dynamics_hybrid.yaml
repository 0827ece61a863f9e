# Equations with a gap: the friction is a parameter, and a network learns the restoring force.
task: dynamics
data: {file: "builtin:pendulum", time: t, outputs: [angle, velocity]}
model:
  kind: equations
  parameters: {friction: {init: 0.2, min: 0}}
  networks: {force: {width: 8}}
  equations:
    angle: velocity
    velocity: force(angle) - friction*velocity
