# One ring inside another.
defaults: [/adaptnet_generated@_here_, _self_]
name: circles
