"""Benchmarks of svmflow against its peers. Run `python -m benchmarks --help`."""
