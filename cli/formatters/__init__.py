"""Terminal output for patients, forecasts and cohorts."""
