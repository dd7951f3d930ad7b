"""Bytes: local and remote files, listing, prefetching, and the files of the cache."""
