"""From the arguments of `extract` to a dataset, a model, devices, views and settings."""
