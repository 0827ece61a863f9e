task: forecast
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
  target: [demand]
  time: date
  group: null
  derive: {}
  features: [demand, temperature]
  lags: 14
  horizon: 1
  calendar: [weekday]
  season: 7
  refits: 0
model:
  width: 8
  depth: 3
  activation: silu
  output_activation: null
  kind: mlp
  linear: true
  channels: joint
train:
  steps: 40
  epochs: null
  batch_size: 128
  sampling: shuffle
  optimizer: adamw
  lr: 0.003
  schedule: cosine
  warmup: 0.05
  momentum: 0.0
  weight_decay: 0.1
  clip: 1.0
  average: 0.99
  loss: mse
  patience: 0
  validate_every: 1
  checkpoint_every: null
  device: auto
  dtype: float32
  mixed_precision: false
  executor: auto
  callbacks: []
seed: 0
