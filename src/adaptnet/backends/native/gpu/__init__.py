"""Trains on a GPU: one member on each thread block."""
