# An npz file with x, y and optionally x_val, y_val, x_test, y_test, or a folder of IDX files.
name: arrays
