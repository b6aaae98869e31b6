name: shallow
depth: 1
