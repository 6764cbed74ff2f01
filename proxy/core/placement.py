"""Which backends a tenant is using, and for what."""

from collections.abc import Awaitable, Callable

from proxy.core.backend import Backend
from proxy.core.clock import gather
from proxy.core.link import Link


class Placement:
    """There is one link, except during a switch."""

    writing: Link
    reading: Link

    def __init__(self) -> None:
        self.links: dict[str, Link] = {}
        self.declaring: list[Link] = []  # where queues, exchanges and bindings must exist

    async def wait_out_outage(self) -> None:
        """Call it before taking a lock, or each in line would use up its patience in turn."""
        for link in self.declaring:
            await link.wait_out_outage()

    async def everywhere(self, request: Callable[[Backend], Awaitable[object]]) -> None:
        """Ask the backends in use, and the one being left if it answers."""
        links = [link for link in self.links.values() if link.connected or link in self.declaring]
        await gather(link.call(request) for link in links)
