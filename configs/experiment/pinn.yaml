# @package _global_
# A physics-informed network learns a damped oscillator from its equation, without data.
defaults:
  - override /data: sampler
  - override /model: mlp

figure: pinn
data:
  sampler: adaptnet.experiments.sample_times
model:
  width: 32
  depth: 2
  activation: tanh
optimizer:
  weight_decay: 0.0
  schedule: cosine
trainer:
  objective: adaptnet.experiments.compute_oscillator_loss
  objective_arguments: {frequency: 20.0, damping: 0.1}
  steps: 20000
  patience: null

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: range(3)
