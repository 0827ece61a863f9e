# A black box with process noise: its drift, its diffusion and the measurement noise are all fitted.
task: dynamics
data: {file: "builtin:double_well", time: t, outputs: [x]}
model: {kind: neural_sde}
