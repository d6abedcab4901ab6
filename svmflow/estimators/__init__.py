"""The five SVMs behind scikit-learn's estimator interface."""
