# Tomorrow's demand, from the last weeks of demand and temperature.
task: forecast
data:
  file: builtin:demand
  time: date
  target: demand      # the past of every other column of numbers is a feature too
  horizon: 1
model: {kind: mlp}
