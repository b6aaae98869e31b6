# @package _global_
# The rows with the largest x are held out, so the test rows lie beyond the training range.
defaults:
  - override /data: wave
  - override /model: shallow

figure: extrapolation
data:
  rows: 600
  split: time
  split_column: x
  val_fraction: 0.0
  test_fraction: 0.3
optimizer:
  lr: 0.03
  schedule: cosine
trainer:
  epochs: 2000
  patience: null
  refit: false

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.activation: relu,tanh,rbf,sine
      seed: range(5)
