# @package _global_
# The same grid of rates at widths from 32 to 512, with μP and without it.
defaults:
  - override /data: surface
  - override /model: mlp
  - override /optimizer: adam

figure:
  name: lr_transfer
  title: The best learning rate, by width
  caption: Under μP, a rate that was tuned on a narrow network suits a wide one.
  metric: train.loss
  x: optimizer.lr
  by: model.width
  panels: model.init
  mark_lowest: true
data:
  rows: 2000
  noise: 0.0
model:
  depth: 2
optimizer:
  schedule: cosine
trainer:
  steps: 40
  batch_size: 256
  eval_every: 10
  keep: last

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.init: auto,mup
      model.width: 32,64,128,256,512
      optimizer.lr: 0.001,0.002,0.004,0.008,0.016,0.032,0.064,0.128
      seed: range(4)
