"""The specification of a job for a backend: its data, network, loss and length."""
