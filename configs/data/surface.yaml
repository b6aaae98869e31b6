# A smooth surface over two inputs.
defaults: [/adaptnet_generated@_here_, _self_]
name: surface
