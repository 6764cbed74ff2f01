"""Puts the `http` listener together."""

from twisted.web.server import Site

from proxy.core.entrance import Entrance
from proxy.frontends.http.site import Root
from proxy.frontends.stomp.websocket import websocket_resource
from proxy.registry import Registry
from proxy.web import Routes, create_site


def create_http_site(entrance: Entrance, registry: Registry) -> Site:
    api = Routes[None]().resource(lambda *_: None)
    root = Root(api, websocket_resource(entrance), lambda: registry.catalog.config.http)
    return create_site(root, entrance.limits.frame_bytes)
