"""From features to the matrix X: encoding, scaling, column weights and PCA."""
