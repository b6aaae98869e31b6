"""Networks, activations, losses and tasks, in plain PyTorch."""
