"""Kernel functions, and the matrices of their values."""
