# A recurrent network that walks forward through the test year.
task: forecast
data:
  file: builtin:demand
  time: date
  target: demand
  lags: 7
  refits: 2           # train again twice during the test, each time on all earlier rows
model: {kind: rnn, cell: gru}
