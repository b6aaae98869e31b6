"""Detects leakage and outliers."""
