# Known equations with four unknown rates, from poor first guesses. The truth is 0.6, 0.03, 0.8, 0.025.
# metrics.json lists each rate with its standard error.
task: dynamics
data: {file: "builtin:predator_prey", time: year, outputs: [prey, predators], test: 0, validation: 0}
model:
  kind: equations
  parameters:
    alpha: {init: 1, min: 0}
    beta: {init: 0.1, min: 0}
    gamma: {init: 1, min: 0}
    delta: {init: 0.1, min: 0}
  equations:
    prey: alpha*prey - beta*prey*predators
    predators: delta*prey*predators - gamma*predators
train: {loss: log_mse}  # the error of a count grows with the count
