# @package _global_
# About 1,000 parameters, spent on one wide layer or on several narrow ones.
defaults:
  - override /data: surface
  - override /model: mlp

figure: depth_vs_width
data:
  rows: 3000
  noise: 0.0
optimizer:
  lr: 0.01
  weight_decay: 0.0
  schedule: cosine
trainer:
  epochs: 500
  patience: null

hydra:
  mode: MULTIRUN
  sweeper:
    zip: [model.width, model.depth]
    params:
      model.width: 250,29,21,15
      model.depth: 1,2,3,5
      seed: range(5)
