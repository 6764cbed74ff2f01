"""The configuration file: its shape, how it is read, and the rules between its parts."""

from proxy.config.load import load_config
from proxy.config.model import BackendConfig, Config, ListenerConfig, ServerTls

__all__ = ["BackendConfig", "Config", "ListenerConfig", "ServerTls", "load_config"]
