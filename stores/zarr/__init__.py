"""The Zarr store of one twin: immutable groups under a root that is replaced atomically."""
