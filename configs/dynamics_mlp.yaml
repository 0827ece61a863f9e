# A feedforward network as a stepper: from this row's state and input to the next row's state.
task: dynamics
data: {file: "builtin:tanks", time: t, inputs: [pump], outputs: [level], warmup: 20}
model: {kind: mlp, states: 2}
