task: pde
problem:
  domain:
    x: [-1.0, 1.0]
    t: [0.0, 1.0]
  time: t
  family: {}
  region: []
  unknowns: [u]
  residual: ['d(u, t) + u*d(u, x) - 0.01/pi*d(u, x, x)']
  energy: null
  conditions:
  - where:
      t: [0.0]
    when: null
    residual: []
    energy: null
    periodic: []
    weight: 1.0
    u: -sin(pi*x)
  - where:
      x: [-1.0, 1.0]
    when: null
    residual: []
    energy: null
    periodic: []
    weight: 1.0
    u: 0.0
  constants: {}
  define: {}
  parameters: {}
  ansatz: {}
  exact: null
  guess: null
  picard: null
  points: 64
  scale: {}
  tolerance: 0.0
data: null
model:
  fourier: null
  width: 8
  depth: 4
  activation: [sine, tanh, tanh]
  output_activation: null
  kind: mlp
train:
  steps: 40
  epochs: null
  batch_size: 64
  sampling: shuffle
  optimizer: lm
  lr: 0.003
  schedule: cosine
  warmup: 0.0
  momentum: 0.0
  weight_decay: 0.0
  clip: 0.0
  average: 0.0
  loss: null
  patience: 0
  validate_every: 4
  checkpoint_every: null
  device: auto
  dtype: float64
  mixed_precision: false
  executor: auto
  callbacks: []
seed: 0
