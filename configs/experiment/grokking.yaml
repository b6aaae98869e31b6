# @package _global_
# Addition modulo 31, learned from some of the pairs and validated on the rest.
defaults:
  - override /data: modular_addition
  - override /model: shallow

figure:
  name: grokking
  title: Grokking
  caption: Both networks soon memorise the training pairs. Only weight decay then finds the rule.
  metric: [train.accuracy, val.accuracy]
  x: epoch
  by: optimizer.weight_decay
data:
  modulus: 31
  val_fraction: 0.35
model:
  width: 128
  init_scale: 6.0
optimizer:
  lr: 0.003
  beta2: 0.98
trainer:
  loss: mse
  steps: 8000
  batch_size: null
  eval_every: 25
  keep: last
  track: [train, weight_norm]

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      optimizer.weight_decay: 0.0,0.3
      seed: range(3)
