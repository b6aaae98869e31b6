"""Composes configs with Hydra, and converts them to jobs. No other package imports Hydra."""
