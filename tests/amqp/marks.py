"""Marks that narrow the `port` fixture."""

import pytest

from tests.support.proxy import BACKENDS


def only(*servers):
    return pytest.mark.parametrize("port", servers, indirect=True)


any_backend = only("embedded", "reference")
"""For behaviour that no backend has a part in."""

proxy_only = only(*BACKENDS)
"""For what RabbitMQ does otherwise, or not at all."""
