"""Trains a pack's stacked weights with autograd and `vmap`."""
