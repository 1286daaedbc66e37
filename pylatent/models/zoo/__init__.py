"""The architectures and hubs, one file each."""
