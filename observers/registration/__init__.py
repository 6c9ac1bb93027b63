"""Rigid registration."""
