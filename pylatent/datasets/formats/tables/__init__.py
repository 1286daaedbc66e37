"""Parquet and Arrow tables of images. Only `format` and `names` can be imported without pyarrow."""
