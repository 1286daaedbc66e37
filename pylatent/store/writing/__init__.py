"""Changing a store. Writers only add files, until a commit has made some provably unused."""
