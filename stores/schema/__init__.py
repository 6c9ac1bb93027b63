"""The records of the store format, and their mapping to Zarr groups."""
