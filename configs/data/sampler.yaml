# Your own function f(batch_size, **arguments), which returns a fresh x or (x, y) at every step.
defaults: [/adaptnet_sampler@_here_, _self_]
name: sampler
