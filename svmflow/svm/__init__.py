"""The five SVM formulations, their training and the fitted model."""
