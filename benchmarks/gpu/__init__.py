"""The benchmarks on a GPU, and the check that `make gpu-check` runs. All data is generated."""
