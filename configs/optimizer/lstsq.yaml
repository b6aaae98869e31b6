name: lstsq
weight_decay: 0.0
