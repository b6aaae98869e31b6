# @package _global_
# The 256-128-100 MLP of Fashion-MNIST's own benchmark table.
defaults:
  - override /data: arrays
  - override /model: mlp

data:
  path: /usr/share/datasets/fashion-mnist  # Debian's dataset-fashion-mnist, or any IDX folder
  val_fraction: 0.1
model:
  width: [256, 128, 100]
  dropout: 0.1
optimizer:
  lr: 0.002
  weight_decay: 0.1
  schedule: cosine
  warmup: 0.03
trainer:
  epochs: 15
  batch_size: 256
