"""Trains on a CPU: one member at a time."""
