# Four periods of a sine.
defaults: [/adaptnet_generated@_here_, _self_]
name: wave
