"""Terminal output of training: for the command line, and for a Python call with `verbose`."""
