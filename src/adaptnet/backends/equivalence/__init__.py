"""Probes that check whether batched training of custom code matches a plain PyTorch loop."""
