# Three nested rings, with a reversible ResNet: its backward pass stores no activations.
task: classification
data:
  file: builtin:rings
  target: ring
model:
  kind: resnet
  variant: reversible   # or momentum, hamiltonian, antisymmetric, highway, equilibrium
  width: 32
  depth: 4              # blocks
train:
  steps: 600
