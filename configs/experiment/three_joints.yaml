# @package _global_
# One input, three ReLU units and one output: ten parameters and three joints.
defaults:
  - override /data: curve
  - override /model: shallow

figure: three_joints
seed: 1  # So small a network often sticks in a local minimum, with a joint to spare.
data:
  rows: 300
model:
  width: 3
optimizer:
  lr: 0.03
  schedule: cosine
trainer:
  epochs: 500
  patience: null
  snapshots: 60
