"""Calibrated volume intervals, and probability maps that are consistent with them."""
