task: sequences
data:
  names: null
  header: null
  missing: []
  sheet: null
  separator: null
  decimal: null
  dates: null
  encoding: null
  categories: []
  drop: []
  file: <in memory>
  rows: null
  test:
    rows: '143:'
  validation: 0.1
  split_seed: 0
  group: stroke
  time: t
  target: shape
  target_kind: label
  features: null
  noise: 0.5
  dropout: 0.3
model:
  width: 8
  depth: 2
  activation: silu
  output_activation: null
  solver:
    method: midpoint
    rtol: 0.001
    atol: 0.0001
    steps: null
    gradient: null
    backend: null
  kind: neural_cde
train:
  steps: 40
  epochs: null
  batch_size: 32
  sampling: shuffle
  optimizer: adamw
  lr: 0.01
  schedule: cosine
  warmup: 0.05
  momentum: 0.0
  weight_decay: 0.2
  clip: 1.0
  average: 0.99
  loss: cross_entropy
  patience: 0
  validate_every: null
  checkpoint_every: null
  device: auto
  dtype: float32
  mixed_precision: false
  executor: auto
  callbacks: []
seed: 0
