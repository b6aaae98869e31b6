# @package _global_
# Networks from too small to far too large for 400 rows, some of whose labels are wrong.
defaults:
  - override /data: clusters
  - override /model: shallow

figure:
  name: double_descent
  title: Double descent
  caption: Test loss peaks at about the width that can first fit every training label.
  metric: [train.accuracy, test.log_loss, test.accuracy]
  x: model.width
  by: data.label_noise
data:
  rows: 2400
  train_rows: 400
  val_fraction: 0.0
  test_fraction: 0.8
optimizer:
  lr: 0.01
trainer:
  steps: 4000
  batch_size: null
  eval_every: 100

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.width: 2,3,4,6,8,11,16,24,32,64,128,256
      data.label_noise: 0.0,0.2
      seed: range(3)
