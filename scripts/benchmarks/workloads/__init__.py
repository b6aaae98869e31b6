"""One module for each workload, with `add_arguments(parser)` and `run_benchmark(options)`."""
