"""Cohort discovery, validation, import and per-patient parallel execution."""
