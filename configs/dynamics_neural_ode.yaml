# A pump fills two tanks in a row. Only the second level is measured, so one state is hidden.
task: dynamics
data:
  file: builtin:tanks
  time: t
  inputs: [pump]
  outputs: [level]
  warmup: 20          # rows of a new record from which the hidden state is estimated
model: {kind: neural_ode, states: 2}
