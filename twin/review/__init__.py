"""Analyses of a twin's metadata: response, forecast verification, alerts and quality checks."""
