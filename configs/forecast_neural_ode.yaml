# Two targets at once. The window is lifted to a state, which flows and is read out.
task: forecast
data:
  file: builtin:demand
  time: date
  target: [demand, temperature]
  lags: 7
model: {kind: neural_ode, width: 32}
