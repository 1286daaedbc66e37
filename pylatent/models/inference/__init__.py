"""The optimised forms of a model. Start at prepare.py, which chooses among them."""
