# A flow in the plane cannot pull a ring out of the one around it. Two more dimensions let it.
task: classification
data:
  file: builtin:rings
  target: ring
model:
  kind: neural_ode
  augment: 2            # the state is (x, y, 0, 0); compare model.augment=0
  time_dependent: true
  activation: tanh
train:
  steps: 600
