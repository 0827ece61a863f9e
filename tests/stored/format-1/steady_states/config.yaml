task: steady_states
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
  parameters: [f, k]
  states: [u, v]
  stable: stable
model:
  width: 8
  depth: 4
  activation: silu
  output_activation: null
  kind: mlp
solution:
  rank: 16
  cut: 0.5
train:
  steps: 90
  epochs: null
  batch_size: 64
  sampling: shuffle
  optimizer: adam
  lr: 0.01
  schedule: cosine
  warmup: 0.05
  momentum: 0.0
  weight_decay: 0.0
  clip: 1.0
  average: 0.0
  loss: mse
  patience: 0
  validate_every: null
  checkpoint_every: null
  device: auto
  dtype: float32
  mixed_precision: false
  executor: auto
  callbacks: []
seed: 0
