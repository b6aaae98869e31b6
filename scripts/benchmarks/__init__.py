"""The benchmarks. `run.py` is the entry point."""
