"""The protocols that clients speak, each a thin translation onto the core."""
