# Two spiral arms.
defaults: [/adaptnet_generated@_here_, _self_]
name: spirals
