"""The `Twin` class, and the ingest, assimilation, forecast and export steps behind it."""
