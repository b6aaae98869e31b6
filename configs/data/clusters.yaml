# Four overlapping clusters in 20 dimensions.
defaults: [/adaptnet_generated@_here_, _self_]
name: clusters
