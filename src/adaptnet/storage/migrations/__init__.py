"""Upgrades what earlier releases stored to the current format, one module per artifact."""
