# (a + b) mod data.modulus for every pair, from one-hot a and b. The pairs that do not train validate.
defaults: [/adaptnet_modular@_here_, _self_]
name: modular_addition
val_fraction: 0.5
test_fraction: 0.0
scaling: none
