# Two interlocking half circles.
defaults: [/adaptnet_generated@_here_, _self_]
name: moons
