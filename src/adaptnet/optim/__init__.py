"""Functional optimizer updates and learning-rate schedules."""
