"""Trains one real module with one real optimizer, as a plain PyTorch loop does."""
