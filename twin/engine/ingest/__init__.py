"""Ingest of one visit. `pipeline` runs the stages in order."""
