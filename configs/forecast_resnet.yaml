# The next three days, from derived columns. A formula can only look back in time.
task: forecast
data:
  file: builtin:demand
  time: date
  derive:
    growth: diff(log(demand), 7)
    warmth: rolling_mean(temperature, 14)
  target: demand
  features: [demand, temperature, growth, warmth]
  lags: 7
  horizon: 3
  test: {from: 2021-01-01}
model: {kind: resnet}
