"""Speed, as ratios to peers within one run. `python -m benchmarks --help` lists the options."""
