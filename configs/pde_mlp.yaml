# Burgers' equation, whose solution steepens into a front at x = 0. A network learns it from the residual.
task: pde
problem:
  domain: {x: [-1, 1], t: [0, 1]}
  unknowns: [u]
  residual: d(u, t) + u*d(u, x) - 0.01/pi*d(u, x, x)
  conditions:
    - {where: {t: 0}, u: -sin(pi*x)}
    - {where: {x: [-1, 1]}, u: 0}     # at x = -1 and at x = 1
model:
  kind: mlp
