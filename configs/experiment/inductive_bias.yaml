# @package _global_
# Four activations on three shapes of curve, with too few units to fit any shape at will.
defaults:
  - override /model: shallow

figure: inductive_bias
data:
  rows: 600
  noise: 0.02
model:
  width: 12
optimizer:
  lr: 0.05
  schedule: cosine
trainer:
  epochs: 2000
  patience: null

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      data: staircase,wave,jagged
      model.activation: sigmoid,tanh,relu,rbf
      seed: range(5)
