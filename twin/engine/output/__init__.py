"""The files that `twin export` and `twin report` write."""
