"""Trains small built-in networks with one Triton program for each member."""
