"""Finding the data files that a dataset's `path` names."""
