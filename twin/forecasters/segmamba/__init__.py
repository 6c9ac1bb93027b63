"""The SegMamba forecaster."""
