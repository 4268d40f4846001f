"""Calibration as AMCT does it, and the search for a deploy model that passes."""
