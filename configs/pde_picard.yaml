# Bratu's problem -u'' = exp(u) by fixed-point iteration: each iterate solves a linear problem.
task: pde
problem:
  domain: {x: [0, 1]}
  residual: d(u, x, x) + exp(previous(u))
  conditions:
    - {where: boundary, u: 0}
  picard: {}
  constants: {theta: 1.5171645990507543}   # solves theta = √2 cosh(theta/4)
  exact: 2*log(cosh(theta/4)/cosh(theta*(x - 0.5)/2))
model:
  kind: mlp
