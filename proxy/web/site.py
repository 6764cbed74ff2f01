"""A web server that refuses a large body before it has piled up."""

import io
from typing import Any

from twisted.web.resource import IResource
from twisted.web.server import Request, Site

from proxy.core.clock import later
from proxy.web.problems import MEDIA_TYPE, too_large

_IDLE_SECONDS = 60
_DISCARD_SECONDS = 2


class _CappedRequest(Request):
    channel: Any
    transport: Any
    _refused = False

    def gotLength(self, length: int | None) -> None:
        self.content = io.BytesIO()
        self._check(length or 0)

    def handleContentChunk(self, data: bytes) -> None:
        assert self.content is not None
        self._check(self.content.tell() + len(data))
        if not self._refused:
            self.content.write(data)

    def requestReceived(self, command: bytes, path: bytes, version: bytes) -> None:
        if self._refused:
            self.transport.loseConnection()
        else:
            Request.requestReceived(self, command, path, version)

    def _check(self, size: int) -> None:
        limit = self.channel.site.body_bytes
        if size > limit and not self._refused:
            self._refused = True
            body = too_large(limit).details.model_dump_json()
            head = f"Content-Type: {MEDIA_TYPE}\r\nContent-Length: {len(body)}\r\nConnection: close"
            self.transport.write(f"HTTP/1.1 413 Content Too Large\r\n{head}\r\n\r\n{body}".encode())
            # Hanging up on a client that is still sending would reset it before it reads why.
            later(_DISCARD_SECONDS, self.transport.abortConnection)


class _Site(Site):
    body_bytes: int

    def log(self, request: Any) -> None:
        """No access log: a query may hold a token."""


def create_site(root: IResource, body_bytes: int) -> Site:
    site = _Site(root, _CappedRequest, parsePOSTFormSubmission=False, timeout=_IDLE_SECONDS)  # type: ignore[no-untyped-call]
    site.body_bytes = body_bytes
    return site
