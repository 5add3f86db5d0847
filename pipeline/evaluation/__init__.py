"""Metrics, calibration, comparison and the report. No torch."""
