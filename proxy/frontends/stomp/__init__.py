"""STOMP 1.0, 1.1 and 1.2, in the dialects of RabbitMQ, ActiveMQ Classic and Artemis."""

from proxy.frontends.stomp.tcp import StompFactory

__all__ = ["StompFactory"]
