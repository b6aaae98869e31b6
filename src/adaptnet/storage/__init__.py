"""Run directories: job records, checkpoints, locks and TensorBoard logs."""
