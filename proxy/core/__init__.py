"""Messaging itself, written once for every protocol and every broker."""
