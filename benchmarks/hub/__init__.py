"""The three commands for models from the Hugging Face hub, against careful scripts."""
