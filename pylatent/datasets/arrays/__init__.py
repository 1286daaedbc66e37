"""What the formats share whose images are arrays of pixels."""
