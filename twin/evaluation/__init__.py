"""Evaluation on a cohort: forecast replay, rule tuning, calibration and observer scoring."""
