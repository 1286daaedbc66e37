"""Files: their versions, atomic writes, downloads, archives and safe unpickling."""
