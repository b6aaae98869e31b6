"""Runs PyTorch code once, and records its operations as a graph."""
