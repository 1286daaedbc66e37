"""`Loader`, which feeds a training loop."""
