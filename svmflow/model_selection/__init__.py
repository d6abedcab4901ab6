"""Hyperparameter tuning and out-of-fold predictions."""
