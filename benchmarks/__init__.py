"""Times mqproxy beside real brokers: `python -m benchmarks --help`."""
