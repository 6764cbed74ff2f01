"""Start-up and shut-down: the one place that wires the parts together."""
