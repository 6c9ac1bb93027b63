"""Readers for volume files, label maps and label schemes."""
