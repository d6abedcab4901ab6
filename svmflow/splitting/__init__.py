"""Detect dependent rows, and build train/test splits and folds that prevent data leakage."""
