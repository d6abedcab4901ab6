"""What a model records of its training rows, to compare new data with."""
