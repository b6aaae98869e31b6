# @package _global_
# A straight boundary, a fixed basis and a learned one, on data that no line separates.
figure: learned_basis
model:
  width: 24
  degree: 3
optimizer:
  lr: 0.03
  schedule: cosine
trainer:
  epochs: 1000
  patience: null

hydra:
  mode: MULTIRUN
  sweeper:
    zip: [model, model.basis]
    params:
      data: circles,spirals
      model: linear,linear,shallow
      model.basis: identity,polynomial,identity
      seed: range(3)
