_target_: hydra_plugins.adaptnet_launcher.GridSweeper
params: null  # swept overrides, for a sweep that lives in a config file
zip: []  # keys whose values go together instead of being crossed
samples: null  # draw this many settings at random instead of the whole grid
seed: 0  # of that draw
halving: null  # at each rung, only one setting in this many trains on
