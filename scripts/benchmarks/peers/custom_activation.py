"""SiLU as a user would write it."""

import torch


def swish(z):
    return z * torch.sigmoid(z)
