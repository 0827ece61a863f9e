task: regression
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
    rows: '150:'
  validation: 0.1
  split_seed: 0
  target: [distance]
  features: null
  group: null
  time: null
  ranks: true
model:
  width: 8
  depth: 2
  activation: relu
  output_activation: null
  time_dependent: null
  augment: null
  solver:
    method: rk4
    rtol: 0.001
    atol: 0.0001
    steps: 2
    gradient: null
    backend: null
  kind: neural_ode
train:
  steps: 40
  epochs: null
  batch_size: 128
  sampling: shuffle
  optimizer: adamw
  lr: 0.01
  schedule: cosine
  warmup: 0.05
  momentum: 0.0
  weight_decay: 0.2
  clip: 0.0
  average: 0.99
  loss: mse
  patience: 0
  validate_every: 3
  checkpoint_every: null
  device: auto
  dtype: float32
  mixed_precision: false
  executor: auto
  callbacks: []
seed: 0
