"""Finds the rows that `data.split=auto` keeps within one split: copies, and those of one entity."""
