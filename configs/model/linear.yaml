name: linear
depth: 0
