# A Neural ODE learns a swinging pendulum from one noisy record with lost samples.
# The score is a free run over the last quarter, which training never sees.
task: dynamics
data: {file: "builtin:pendulum", time: t, outputs: [angle, velocity]}
model: {kind: neural_ode}
