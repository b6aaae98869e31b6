"""The GPU target: a program is one kernel, in which a thread block runs one job."""
