"""Metrics of forecast maps, segmentations and volume intervals."""
