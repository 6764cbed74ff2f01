"""One small client per protocol, each quick enough to keep a server busy."""
