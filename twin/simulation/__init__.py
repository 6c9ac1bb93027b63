"""Simulation of follow-up MRI series with exact labels."""
