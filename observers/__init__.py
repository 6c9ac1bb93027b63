"""Session input, preprocessing, registration, and the observers that segment a scan."""
