# The phase diagram of the Gray-Scott reaction from observed states alone. Each network is a residual network.
task: steady_states
data:
  file: builtin:gray_scott   # a row for each state; empty u and v mean that there is none
  parameters: [f, k]
  states: [u, v]
  stable: stable             # optional
model:
  kind: resnet
