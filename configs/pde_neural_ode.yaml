# Heat on a loop. One network solves it for every diffusivity k in a range.
task: pde
problem:
  domain: {x: [0, 2*pi], t: [0, 1]}
  family: {k: [0.1, 1]}
  residual: d(u, t) - k*d(u, x, x)
  ansatz: {u: sin(x) + t*net}   # the initial condition holds for any network
  conditions:
    - {periodic: x}
  exact: exp(-k*t)*sin(x)
  points: 1024
model:
  kind: neural_ode
