# @package _global_
# Error against width, on a curve without noise.
defaults:
  - override /data: curve
  - override /model: shallow

figure: universal_approximation
data:
  rows: 2000
  noise: 0.0
optimizer:
  schedule: cosine
trainer:
  epochs: 1000
  patience: null

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.width: 2,4,8,16,32,64,128,256
      seed: range(5)
