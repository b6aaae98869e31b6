# Your own function. It returns (x, y), (x, y, x_test, y_test), a DataFrame, or a dict with those
# keys and perhaps x_val and y_val.
defaults: [/adaptnet_loader@_here_, /adaptnet_columns@_here_, _self_]
name: custom
