# @package _global_
model:
  name: mlp
  width: 192
  depth: 3
optimizer:
  lr: 0.004
  weight_decay: 0.1  # for adamw; the other optimizers set their own
