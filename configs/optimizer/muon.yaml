name: muon
momentum: 0.95
nesterov: true
