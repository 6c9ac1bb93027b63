"""Assimilators, which update the state from each observation and gate proposals."""
