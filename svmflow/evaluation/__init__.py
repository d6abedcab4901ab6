"""Test results, baselines, and scores on new data."""
