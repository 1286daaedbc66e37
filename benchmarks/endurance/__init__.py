"""What a long job relies on: `python -m benchmarks.endurance COMMAND`."""
