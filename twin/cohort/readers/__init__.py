"""Readers for each source of a cohort: directories, tables and stores."""
