"""Scores, curves, decision thresholds and statistical significance."""
