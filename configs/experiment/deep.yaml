# @package _global_
# Fifty hidden layers, with residual connections and without them.
defaults:
  - override /data: spirals
  - override /model: mlp

figure:
  name: deep
  title: Fifty layers
  caption: The two networks have the same layers. In one, each adds its result to its input.
  metric: [train.loss, val.accuracy]
  x: epoch
  by: model.residual
model:
  width: 32
  depth: 50
  norm: layer
optimizer:
  lr: 0.003
  weight_decay: 0.0
  schedule: cosine
trainer:
  epochs: 50
  patience: null

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.residual: false,true
      seed: range(5)
