"""Training of the observer and the forecaster."""
