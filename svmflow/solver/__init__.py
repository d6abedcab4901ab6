"""The one optimiser behind every SVM. It knows nothing of classes or targets."""
