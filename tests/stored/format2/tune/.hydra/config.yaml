data:
  name: surface
  task: auto
  val_fraction: 0.0
  test_fraction: 0.0
  split: random
  split_column: null
  split_seed: 0
  folds: null
  fold: null
  scaling: robust
  path: null
  test_path: null
  target: null
  features: null
  rows: 40
  noise: 0.1
  seed: 0
model:
  name: mlp
  width: 3
  depth: 1
  activation: silu
  dropout: 0.1
  basis: identity
  degree: 3
  clip: 3.0
  bins: 0
  cosines: 0
  frequency: 1.0
  input_scale: false
optimizer:
  name: adamw
  lr: 0.008
  weight_decay: 0.05
  momentum: 0.0
  nesterov: false
  beta1: 0.9
  beta2: 0.95
  eps: 1.0e-08
  clip_norm: null
  schedule: cosine
  warmup: 0.1
  step_epochs: 30
  step_factor: 0.1
trainer:
  epochs: 2
  batch_size: 64
  patience: null
  keep: loss
  loss: auto
  objective: null
  metrics: []
  callbacks: []
  huber_delta: 1.0
  class_weight: null
  device: auto
  backend: auto
  dtype: float32
  cuda_graph: true
  snapshots: 0
  checkpoint_seconds: 10.0
seed: 0
figure: null
dry_run: false
tune:
  seconds: null
  effort: 1.0
  folds: 3
  recipes:
  - model.bins: 2
    model.cosines: 1
    model.input_scale: true
  - {}
  trend_recipes:
  - model.depth: 1
    model.activation: relu
    model.clip: null
    model.dropout: 0.0
    optimizer.weight_decay: 0.1
  - model.depth: 0
    model.clip: null
    optimizer.lr: 0.05
    optimizer.weight_decay: 0.0
    length: 3
