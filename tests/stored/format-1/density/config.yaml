task: density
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
  validation: 0.15
  split_seed: 0
  features: null
  group: null
  time: null
model:
  width: 8
  depth: 3
  activation: tanh
  output_activation: null
  time_dependent: true
  augment: null
  solver:
    method: tsit5
    rtol: 0.0002
    atol: 0.0002
    steps: 8
    gradient: null
    backend: null
  kind: neural_ode
  flows: 1
  trace: exact
train:
  steps: 40
  epochs: null
  batch_size: 128
  sampling: shuffle
  optimizer: adamw
  lr: 0.015
  schedule: cosine
  warmup: 0.03
  momentum: 0.0
  weight_decay: 0.0
  clip: 2.0
  average: 0.98
  loss: null
  patience: 0
  validate_every: 10
  checkpoint_every: null
  device: auto
  dtype: float32
  mixed_precision: false
  executor: auto
  callbacks: []
seed: 0
