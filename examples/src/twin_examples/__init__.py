"""Plug-ins for twin, as a third party would write them."""
