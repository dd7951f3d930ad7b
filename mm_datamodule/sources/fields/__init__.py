"""Reading a row's single values, and keeping account of those that were read."""
