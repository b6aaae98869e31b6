# @package _global_
# Five features pass through two dimensions (Elhage et al., Toy Models of Superposition, 2022).
defaults:
  - override /data: sampler

figure: superposition
data:
  sampler: adaptnet.experiments.sample_sparse_features
  arguments: {feature_count: 5, sparsity: 0.9}
  rows: 10000
model:
  _target_: adaptnet.experiments.TiedAutoencoder
  hidden: 2
optimizer:
  schedule: cosine
trainer:
  objective: adaptnet.experiments.compute_reconstruction_loss
  objective_arguments: {decay: 0.9}
  steps: 4000
  batch_size: 256
  patience: null

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      data.arguments.sparsity: 0.0,0.7,0.95
      seed: range(5)
