task: stopping
problem:
  process:
    kind: gbm
    assets: 2
    spot: [100.0]
    rate: 0.05
    dividend: [0.1]
    volatility: [0.2]
    correlation: 0.0
  payoff: max(max(S) - 100, 0)
  maturity: 3.0
  dates: 9
  rate: null
  paths:
    train: 8889
    lower: 18204
    outer: 68
    inner: 73
data: null
model:
  width: 8
  depth: 3
  activation: relu
  output_activation: null
  kind: mlp
train:
  steps: 40
  epochs: null
  batch_size: 2048
  sampling: shuffle
  optimizer: adam
  lr: 0.01
  schedule: cosine
  warmup: 0.05
  momentum: 0.0
  weight_decay: 0.0
  clip: 0.0
  average: 0.0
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
