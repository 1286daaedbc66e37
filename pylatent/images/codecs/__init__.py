"""A reader for each image format that needs more than Pillow's own."""
