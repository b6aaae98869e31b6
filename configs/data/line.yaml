# A noisy line, y = 0.5 + 1.5 x.
defaults: [/adaptnet_generated@_here_, _self_]
name: line
