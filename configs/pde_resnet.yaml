# Poisson's equation on a ring, with a value on the outer edge and a flux on the inner one.
task: pde
problem:
  domain: {x: [-1, 1], y: [-1, 1]}
  define:
    r: sqrt(x^2 + y^2)
  region: {outer: r < 1, inner: r > 0.5}
  residual: laplace(u) + 4
  conditions:
    - {where: outer, u: x*y}
    - {where: inner, dn(u): 1 - 4*x*y}   # the derivative along the outward normal
  exact: 1 - r^2 + x*y                   # only for the score
model:
  kind: resnet
