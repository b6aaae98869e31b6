# A smooth curve of one input.
defaults: [/adaptnet_generated@_here_, _self_]
name: curve
