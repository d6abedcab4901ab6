"""Learn the weights and column transforms of a sum of kernels by gradient descent."""
