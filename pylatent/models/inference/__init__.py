"""The optimised forms of a model."""
