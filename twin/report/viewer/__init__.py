"""The data of the slice viewer on a patient's page."""
