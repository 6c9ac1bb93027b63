"""Per-patient evaluation jobs, their cached runner, and the selection of results."""
