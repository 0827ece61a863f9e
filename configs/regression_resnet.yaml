# How far does a ball fly? Predicts a number from three numbers and a category, with a residual network.
task: regression
data:
  file: builtin:projectiles   # or your own table
  target: distance            # every other column is a feature
model:
  kind: resnet
