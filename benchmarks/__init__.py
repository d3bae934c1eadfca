"""Measures Riffle beside its peers. Run `python -m benchmarks --help` for the options."""
