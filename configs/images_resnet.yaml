# Rings, frames and crosses in small noisy pictures, told apart by a convolutional ResNet.
task: classification
data:
  file: builtin:shapes   # a flat table; or IDX, .npz or .npy files
  target: label
  image: [16, 16]        # a square picture is recognised without this line
model:
  kind: resnet
