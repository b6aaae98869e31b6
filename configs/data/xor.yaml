# Two classes in opposite quadrants.
defaults: [/adaptnet_generated@_here_, _self_]
name: xor
