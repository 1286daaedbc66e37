"""The formats whose inputs are videos or robot episodes."""
