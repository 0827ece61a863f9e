# Deep Ritz on a square with a slit, at whose tip the solution's gradient is infinite.
task: pde
problem:
  domain: {x: [-1, 1], y: [-1, 1]}
  define:
    g: sqrt((sqrt(x^2 + y^2) - x)/2)   # √r sin(φ/2)
  energy: (d(u, x)^2 + d(u, y)^2)/2
  conditions:
    - {where: boundary, u: g}
    - {where: {y: 0, x: {from: 0, to: 1}}, u: 0}
  exact: g
model:
  kind: mlp
