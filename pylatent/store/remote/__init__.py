"""What reading a store in object storage takes: ranges, caches and uploads."""
