# adaptnet tune: the settings that all recipes share, then the recipes.
defaults:
  - config
  - adaptnet_tune
  - _self_
  - override model: mlp
  - override hydra/launcher: basic
  - override hydra/sweeper: basic

data:
  val_fraction: 0.0  # cross-validation replaces the validation split
  test_fraction: 0.0  # every row trains some member; data.test_path gives a test score
  scaling: robust
  drop_wild_targets: true
model:
  width: 128
  depth: 3
  activation: silu
  dropout: 0.1
  clip: 3.0
optimizer:
  lr: 0.008
  weight_decay: 0.05
  beta2: 0.95
  schedule: cosine
  warmup: 0.1
trainer:
  patience: null

tune:
  linear: auto
  # The most widely useful come first. `length` multiplies the number of epochs.
  recipes:
    # General. The recipes that start with <<: *muon override this one.
    - &muon {optimizer.name: muon, optimizer.schedule: constant, optimizer.ema: 0.97,
       optimizer.weight_decay: 0.3, model.width: 64, model.depth: 2, model.input_scale: true,
       model.bins: 48}
    # Smooth targets with little noise. The recipes that start with <<: *annealed override this one.
    - &annealed {optimizer.name: muon, optimizer.lr: 0.02, optimizer.weight_decay: 0.1,
       model.width: 48, model.activation: gelu, model.dropout: 0.02, model.input_scale: true,
       length: 1.5}
    # A few sharp thresholds. At this rate, weight decay switches off most of the bins.
    - {<<: *annealed, optimizer.lr: 0.03, optimizer.weight_decay: 0.26, model.width: 24,
       model.depth: 2, model.activation: silu, model.dropout: 0.1, model.bins: 160, length: 1.3}
    # Mostly additive effects.
    - {<<: *muon, optimizer.lr: 0.025, optimizer.weight_decay: 0.17, optimizer.ema: 0.99,
       model.width: 32, model.depth: 1, model.dropout: 0.3, model.bins: 16}
    # Interactions between a few thresholds.
    - {<<: *annealed, optimizer.lr: 0.045, optimizer.weight_decay: 0.21, model.width: 24,
       model.activation: silu, model.dropout: 0.2, model.bins: 24, length: 2.2}
    # Fine detail, such as coordinates or codes stored as numbers.
    - {<<: *annealed, optimizer.lr: 0.03, optimizer.weight_decay: 0.35, model.width: 32,
       model.depth: 2, model.activation: silu, model.dropout: 0.05, model.bins: 24,
       model.cosines: 6, model.frequency: 20, length: 1.4}
    # Steps and bends with little noise.
    - {<<: *annealed, optimizer.lr: 0.03, optimizer.weight_decay: 0.26, model.depth: 2,
       model.activation: silu, model.dropout: 0.05, model.bins: 48, length: 1}
    # Mostly noise: weight decay drives the scales of uninformative columns to zero.
    - {<<: *muon, model.bins: 12, model.width: 32, optimizer.weight_decay: 0.8}
    # Saturating effects.
    - {<<: *muon, optimizer.lr: 0.025, optimizer.weight_decay: 0.34, model.width: 16,
       model.depth: 1, model.activation: tanh, model.dropout: 0.0, model.bins: 16, length: 1.6}
    # Many informative columns.
    - {<<: *muon, model.bins: 24, model.input_scale: false}
    # A wide network, with AdamW.
    - {model.depth: 4, model.activation: gelu, model.dropout: 0.05, model.input_scale: true,
       optimizer.weight_decay: 0.1, length: 1.2}
    # Fine detail, at a constant rate.
    - {<<: *muon, model.bins: 32, model.cosines: 6, model.frequency: 20, model.width: 48,
       optimizer.weight_decay: 0.5, length: 1.2}
    # Effects of individual input values.
    - {<<: *muon, model.bins: 128, model.width: 32, optimizer.ema: 0.98, length: 1.5}
    # Low-curvature targets.
    - {model.bins: 4, model.input_scale: true, model.activation: gelu, model.dropout: 0.15,
       optimizer.weight_decay: 0.1, optimizer.ema: 0.99, length: 1.5}
    # Additive effects, in a wider network.
    - {<<: *muon, model.bins: 24, model.depth: 1, model.dropout: 0.2}
  # For nonnegative, long-tailed targets. The network outputs the log of the mean, which a high
  # dropout rate would bias.
  skewed_recipes:
    - {trainer.loss: poisson, model.width: 32, model.depth: 2, model.input_scale: true,
       model.clip: 6.0, model.dropout: 0.0, optimizer.weight_decay: 0.3}
    - {<<: *muon, trainer.loss: poisson, model.bins: 32, model.width: 48, model.dropout: 0.03}
  # With data.split=time these come first. Bins and clipping saturate outside the training range,
  # whereas these recipes extrapolate a trend.
  trend_recipes:
    - {model.depth: 1, model.activation: relu, model.clip: null, model.dropout: 0.0,
       optimizer.weight_decay: 0.1}
    - {model.depth: 0, model.clip: null, optimizer.lr: 0.05, optimizer.weight_decay: 0.0, length: 3}
  # For a custom module, whose architecture is fixed. They span the usual rates and decays.
  module_recipes:
    - {optimizer.lr: 0.004, optimizer.weight_decay: 0.1}
    - {optimizer.lr: 0.016, optimizer.weight_decay: 0.3}
    - {optimizer.lr: 0.001, optimizer.weight_decay: 0.01, length: 1.5}
    - {optimizer.lr: 0.016, optimizer.weight_decay: 0.02, length: 1.5}
    - {optimizer.lr: 0.004, optimizer.weight_decay: 1.0, optimizer.schedule: constant,
       optimizer.ema: 0.98}
    - {optimizer.lr: 0.05, optimizer.weight_decay: 0.05}

hydra:
  help:
    app_name: adaptnet tune
    header: |
      Search for the most accurate ensemble of MLPs for a table.

        adaptnet tune data=table data.path=cars.csv data.target=Price [tune.seconds=60]
