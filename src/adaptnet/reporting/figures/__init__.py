"""The figures of a report. `plot_*` functions create a figure, and `draw_*` ones fill axes."""
