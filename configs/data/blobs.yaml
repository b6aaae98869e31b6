# Three round clusters.
defaults: [/adaptnet_generated@_here_, _self_]
name: blobs
