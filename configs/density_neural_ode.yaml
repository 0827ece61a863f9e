# Learns the density of points from eight Gaussians on a circle, as a continuous normalising flow.
# Then `nnode predict` gives each row's log-density, and `nnode sample` draws new rows.
task: density
data:
  file: builtin:gaussians   # or your own table; every column of numbers is a coordinate
model:
  kind: neural_ode
