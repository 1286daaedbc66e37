"""The sections that start from JPEG files: loading batches, extracting, and time under the GIL."""
