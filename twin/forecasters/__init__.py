"""Process models, which propose a future state from the current state and a horizon in days."""
