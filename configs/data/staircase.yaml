# Five steps of one input.
defaults: [/adaptnet_generated@_here_, _self_]
name: staircase
