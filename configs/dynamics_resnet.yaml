# A residual network as a stepper: `depth` Euler blocks, with shared weights, lead from row to row.
task: dynamics
data: {file: "builtin:pendulum", time: t, outputs: [angle, velocity]}
model: {kind: resnet, depth: 4}
