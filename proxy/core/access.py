"""One connection's rights: what it may name, and the queues that are its own."""

from __future__ import annotations

import hashlib
from typing import TYPE_CHECKING, Literal

from proxy.core.address import (
    MAX_NAME_BYTES,
    NATIVE,
    QUEUE,
    REPLY,
    RESERVED_PREFIX,
    Address,
    is_temporary,
    queue_address,
    temporary_name,
)
from proxy.core.errors import Forbidden, Invalid, Locked, NotFound, OverLimit
from proxy.core.permissions import allows, allows_every_key
from proxy.core.replies import SIGNED_PREFIX
from proxy.core.settings import UserSettings
from proxy.core.target import Target
from proxy.core.topology import PLAIN_QUEUE, Binding, ExchangeSpec, QueueSpec

if TYPE_CHECKING:
    from proxy.core.tenant import Tenant

Right = Literal["read", "write", "use"]
"""Either right is enough to `use` a destination: to declare it, or name it for replies."""


def subscription_queue(*identity: str) -> str:
    """The queue behind a durable subscription."""
    return f"{RESERVED_PREFIX}sub.{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}"


class Access:
    """Every request of a client that names a destination passes through here."""

    __slots__ = ("_granted", "_owned", "_tenant", "_user", "_username")

    def __init__(self, tenant: Tenant, username: str, user: UserSettings) -> None:
        self._tenant = tenant
        self._username = username
        self._user = user
        self._owned: dict[str, None] = {}  # exclusive queues, which end with the connection
        self._granted: dict[str, None] = {}  # the proxy's own queues that it may read

    @property
    def user(self) -> UserSettings:
        return self._user

    def permits(self, right: Right, address: Address) -> bool:
        read, write = self._user.read, self._user.write
        if address.exchange in (QUEUE, REPLY) and address.key.startswith(RESERVED_PREFIX):
            name = address.key
            is_reply_address = is_temporary(name) or name.startswith(SIGNED_PREFIX)
            return (
                name in self._owned
                or name in self._granted
                or (right != "read" and is_reply_address)
            )
        if read is None and write is None:
            return True
        patterns = {"read": read, "write": write, "use": (read or []) + (write or [])}[right]
        return allows(patterns or [], address)

    def check(self, right: Right, address: Address) -> None:
        if address.exchange == NATIVE or "\0" in address.exchange + address.key:
            raise Invalid(f"{str(address)!r} is not a valid destination")
        if max(len(part.encode()) for part in address) > MAX_NAME_BYTES:
            raise Invalid(f"a name is over the limit of {MAX_NAME_BYTES} bytes")
        if not self.permits(right, address):
            if address.exchange == QUEUE and is_temporary(address.key):
                raise Locked(f"queue {address.key} belongs to another connection")
            verb = "write to" if right == "write" else right
            raise Forbidden(f"user {self._username!r} may not {verb} {address}")

    def check_queue(self, right: Right, name: str) -> None:
        if not name:
            raise Invalid("the queue's name is empty")
        self.check(right, queue_address(name))
        if self._tenant.catalog.spec(name).exclusive and name not in self._owned:
            raise Locked(f"queue {name} belongs to another connection")

    def target(
        self, address: Address, declare: QueueSpec | None = None, binding: Binding | None = None
    ) -> Target:
        """Clear an address for sending. Front ends keep the result for later sends."""
        if address.exchange == REPLY:
            address, declare = queue_address(address.key), None
        self.check("write", address)
        if declare is not None:
            if not address.key:
                raise Invalid("the queue's name is empty")
            self._check_arguments(declare)
            declare = (
                declare.model_copy(update={"exclusive": False}) if declare.exclusive else declare
            )
        if binding is not None:
            self.check("read", Address(binding.exchange, binding.key))
        return Target(address, declare, binding)

    def _check_arguments(self, spec: QueueSpec) -> None:
        if spec.dead_letter_exchange is not None:
            self._check_onward(spec.dead_letter_exchange, spec.dead_letter_routing_key)

    def _check_onward(self, exchange: str, key: str | None) -> None:
        """Clear a route that passes messages on. Without a key, each keeps its sender's."""
        read, write = self._user.read, self._user.write
        restricted = read is not None or write is not None
        if key is None and restricted and not allows_every_key(write or [], exchange):
            where = f"the exchange {exchange!r} with any key, as this route could"
            raise Forbidden(f"user {self._username!r} may not write to {where}")
        self.check("write", Address(exchange, key or ""))

    # Queues

    async def temporary_queue(self, spec: QueueSpec = PLAIN_QUEUE) -> str:
        """A new queue that only this connection reads, and that ends with it."""
        self._check_owned()
        name = temporary_name()
        self._check_arguments(spec)
        self._owned[name] = None
        await self._tenant.catalog.declare_temporary(name, spec)
        return name

    async def declare_queue(self, name: str, spec: QueueSpec, strict: bool = False) -> None:
        """Unless `strict`, a queue that exists need only agree with the arguments given."""
        tenant = self._tenant
        self.check_queue("use", name)
        if name.startswith(RESERVED_PREFIX) and name not in self._granted:
            await self.require_queue(name)
            return
        self._check_arguments(spec)
        if spec.exclusive and name not in self._owned:
            if name in tenant.catalog.queues or await tenant.catalog.has_queue(name):
                raise Locked(f"queue {name} is there already, and is not exclusive")
            self._check_owned()
            await tenant.claim(f"queue/{name}", self, f"queue {name} belongs to another connection")
            self._owned[name] = None
        await tenant.catalog.declare_queue(name, spec, strict)

    async def require_queue(self, name: str, right: Right = "use") -> None:
        self.check_queue(right, name)
        if not await self._tenant.catalog.has_queue(name):
            raise NotFound(f"there is no queue {name}")
        self._tenant.housekeeper.queue_used(name)

    async def delete_queue(self, name: str) -> None:
        self.check_queue("read", name)
        await self._tenant.catalog.delete_queue(name)
        if name in self._owned:
            del self._owned[name]
            await self._tenant.disclaim(f"queue/{name}", self)

    async def purge_queue(self, name: str) -> int:
        await self.require_queue(name, "read")
        return await self._tenant.inspector.purge(name)

    def open_subscription(self, queue: str, source: Address) -> None:
        """Let this connection declare and read the queue of a durable subscription."""
        self.check("read", source)
        self._check_collected(queue)
        self._granted[queue] = None

    async def delete_subscription(self, queue: str) -> None:
        self._check_collected(queue)
        self._granted.pop(queue, None)
        await self._tenant.catalog.delete_queue(queue)

    def _check_collected(self, queue: str) -> None:
        """A subscription's name is no secret, so it is for those who may read what it collects."""
        for binding in self._tenant.catalog.bindings_to(queue):
            self.check("read", Address(binding.exchange, binding.key))

    def _check_owned(self) -> None:
        catalog, limit = self._tenant.catalog, self._tenant.limits.subscriptions
        if len(self._owned) >= limit:
            self._owned = {
                n: None for n in self._owned if n in catalog.temporary or n in catalog.queues
            }
        if len(self._owned) >= limit:
            raise OverLimit(f"a connection may have {limit} temporary or exclusive queues")

    async def give_up_queues(self, temporary: bool) -> None:
        """Delete the temporary queues, or else the exclusive ones that the client named."""
        catalog = self._tenant.catalog
        for name in [name for name in self._owned if is_temporary(name) == temporary]:
            if catalog.spec(name).exclusive:
                await catalog.delete_queue(name)
            self._owned.pop(name, None)
            await self._tenant.disclaim(f"queue/{name}", self)

    # Exchanges and bindings

    async def declare_exchange(self, name: str, spec: ExchangeSpec) -> None:
        self.check("use", Address(name, ""))
        if name not in self._tenant.catalog.wiring.exchanges:
            _check_not_built_in(name)
        if spec.alternate_exchange is not None:
            self._check_onward(spec.alternate_exchange, None)
        await self._tenant.catalog.wiring.declare_exchange(name, spec)

    async def require_exchange(self, name: str) -> None:
        await self._tenant.catalog.wiring.require_exchange(name)

    async def delete_exchange(self, name: str) -> None:
        self.check("write", Address(name, ""))
        _check_not_built_in(name)
        await self._tenant.catalog.wiring.delete_exchange(name)

    async def bind(self, binding: Binding) -> None:
        self._check_binding(binding)
        await self._tenant.catalog.wiring.bind(binding)

    async def unbind(self, binding: Binding) -> None:
        self._check_binding(binding)
        await self._tenant.catalog.wiring.unbind(binding)

    def _check_binding(self, binding: Binding) -> None:
        if binding.exchange == QUEUE or (binding.to_exchange and binding.destination == QUEUE):
            raise Forbidden("the default exchange takes no bindings")
        self.check("read", Address(binding.exchange, binding.key))
        if binding.to_exchange:
            source = self._tenant.catalog.wiring.exchanges.get(binding.exchange)
            by_key = source is not None and source.type in ("direct", "topic")
            self._check_onward(binding.destination, binding.key if by_key else None)
        else:
            self.check_queue("read", binding.destination)


def _check_not_built_in(exchange: str) -> None:
    if not exchange or exchange.startswith(("amq.", RESERVED_PREFIX)):
        raise Forbidden(f"the exchange name {exchange!r} is reserved")
