"""Comparison of a cohort's patient with the stored twin, which decides what an import changes."""
