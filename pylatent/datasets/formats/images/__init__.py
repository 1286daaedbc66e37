"""Loose image files, tars and zips, which are read as one tree."""
