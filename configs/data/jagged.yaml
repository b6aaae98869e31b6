# A zigzag of twelve straight pieces.
defaults: [/adaptnet_generated@_here_, _self_]
name: jagged
