"""Benchmarks of hgclr-dist. Run `python -m benchmarks --help`."""
