"""Finding which rows of an existing store can stay."""
