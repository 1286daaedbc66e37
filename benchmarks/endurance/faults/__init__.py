"""Seeded faults in extractions, with locks disabled, while a reader watches the store."""
