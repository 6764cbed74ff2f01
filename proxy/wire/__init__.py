"""Codecs: bytes in, frames out. They know nothing of sockets or Twisted."""
