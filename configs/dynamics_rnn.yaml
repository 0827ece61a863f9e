# A recurrent network reads the first 20 points of a spiral and continues it.
task: dynamics
data: {file: "builtin:spirals", group: spiral, time: t, outputs: [x, y], warmup: 20}
model: {kind: rnn, cell: gru}  # or rnn, or continuous
