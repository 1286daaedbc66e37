"""Running an extraction on several devices or machines."""
