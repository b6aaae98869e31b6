"""Optimizers, schedules, the step and the loop. Nothing here reads or writes a file."""
