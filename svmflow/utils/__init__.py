"""Array types, reproducible math, progress, and storage."""
