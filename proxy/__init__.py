"""mqproxy: frees applications from their message broker."""

__version__ = "0.1.0"
