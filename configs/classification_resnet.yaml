# Three nested rings, which no line separates, told apart by a residual network.
task: classification
data:
  file: builtin:rings         # or your own table
  target: ring                # every other column is a feature
model:
  kind: resnet
