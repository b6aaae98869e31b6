# @package _global_
# An MLP for MNIST-1D (Greydanus and Kobak). Give the file as data.path=mnist1d.npz.
defaults:
  - override /data: arrays
  - override /model: mlp

data:
  val_fraction: 0.1
model:
  width: 256
  depth: 3
  activation: gelu
  dropout: 0.2
optimizer:
  lr: 0.005
  weight_decay: 0.3
  schedule: cosine
trainer:
  epochs: 100
  batch_size: 128
  patience: null
  keep: accuracy
