# Two constants of a pendulum's equation, fitted to noisy measurements. The true ones are 1 and 0.05.
task: pde
problem:
  domain: {t: [0, 50]}
  unknowns: [angle]
  parameters:
    stiffness: {init: 2, min: 0}
    friction: {init: 0.2, min: 0}
  residual: d(angle, t, t) + friction*d(angle, t) + stiffness*sin(angle)
data:
  file: builtin:pendulum   # a column for each coordinate, and for each unknown that was measured
model:
  kind: mlp
