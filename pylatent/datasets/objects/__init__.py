"""Python objects as sources: lists, map-style datasets, and those of Hugging Face's `datasets`."""
