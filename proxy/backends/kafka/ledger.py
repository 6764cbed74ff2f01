"""Keeps the queues' progress on the broker: commits it, renews it and trims what lies behind it."""

from __future__ import annotations

import logging
import time

from proxy.backends.kafka.catalog import Catalog
from proxy.backends.kafka.claims import Claims
from proxy.backends.kafka.cluster import Cluster, Commit, Topic
from proxy.backends.kafka.link import Link
from proxy.backends.kafka.progress import Progress
from proxy.core import clock
from proxy.core.errors import ProxyError, Unavailable
from proxy.core.locks import Lock

log = logging.getLogger(__name__)

COMMIT_SECONDS = 0.05
TRIM_SECONDS = 5
FIRST_RENEWAL_SECONDS = 30
RENEWAL_SECONDS = 3600


class Account:
    """The progress of a queue that this proxy reads."""

    def __init__(self, topic: Topic, progress: list[Progress], starts: list[int]) -> None:
        self.topic = topic
        self.progress = progress
        self.starts = starts
        self.is_own: bool | None = None


class Ledger:
    def __init__(self, link: Link, cluster: Cluster, catalog: Catalog, claims: Claims) -> None:
        self._link = link
        self._cluster = cluster
        self._catalog = catalog
        self._claims = claims
        self._uncommitted: set[Account] = set()
        self._untrimmed: dict[Topic, Account] = {}
        self._committing = Lock()
        self.trimming = Lock()
        """Held while a topic is deleted, so that no trim can hit its successor."""
        self._changes = clock.Signal()
        self._renewal_due = time.monotonic()
        link.run(self._keep_committing())
        link.every(TRIM_SECONDS, self.trim)
        link.every(FIRST_RENEWAL_SECONDS, self._renew_when_due)

    async def read(self, topic: Topic) -> Account:
        partitions = topic.partitions
        commits = await self._cluster.committed(partitions)
        starts, ends = await clock.gather(
            [self._cluster.starts(partitions), self._cluster.ends(partitions)]
        )
        progress = [
            Progress.restore(topic.id, *commits.get(partition, Commit(-1, "")), start, end)
            for partition, start, end in zip(partitions, starts, ends, strict=True)
        ]
        return Account(topic, progress, starts)

    def touch(self, account: Account) -> None:
        self._uncommitted.add(account)
        self._changes.fire()

    async def commit(self) -> None:
        async with self._committing:
            await self._link.sleep(0)  # Hundreds may be in line, and must not unwind recursively.
            accounts, self._uncommitted = self._uncommitted, set()
            commits = {
                partition: Commit(progress.floor, progress.metadata())
                for account in accounts
                for partition, progress in zip(
                    account.topic.partitions, account.progress, strict=True
                )
            }
            try:
                await self._cluster.commit(commits)
            except ProxyError as error:
                self._link.fail(error)
                raise Unavailable(str(error)) from None
            self._untrimmed |= {account.topic: account for account in accounts}

    async def skip_to_end(self, topic: Topic) -> None:
        """Empty a queue without touching its topic."""
        ends = await self._cluster.ends(topic.partitions)
        async with self._committing:
            await self._cluster.commit(
                {at: Commit(end, "") for at, end in zip(topic.partitions, ends, strict=True)}
            )

    async def trim(self) -> None:
        """Delete settled records from the proxy's own topics, so that nothing can replay them."""
        for topic in list(self._untrimmed):
            async with self.trimming:
                try:
                    if account := self._untrimmed.pop(topic, None):
                        await self._trim(account)
                except ProxyError as error:
                    self._link.check()
                    log.warning("%s", error)
        async with self.trimming:  # One may still be under way.
            pass

    async def _trim(self, account: Account) -> None:
        topic = account.topic
        floors = [progress.floor for progress in account.progress]
        if floors == account.starts:
            return
        if account.is_own is None:
            account.is_own = await self._cluster.is_own(topic.name)
        # These offsets would destroy unread records in a topic that has been made again.
        if account.is_own and not await self._cluster.changed([topic]):
            await clock.gather(map(self._cluster.trim, topic.partitions, floors))
            account.starts = floors

    async def _keep_committing(self) -> None:
        while True:
            while not self._uncommitted:
                await self._link.wait(self._changes)
            await self._link.sleep(COMMIT_SECONDS)
            await self.commit()

    async def _renew_when_due(self) -> None:
        if time.monotonic() >= self._renewal_due:
            await self._renew()
            self._renewal_due = time.monotonic() + RENEWAL_SECONDS

    async def _renew(self) -> None:
        """Commit idle queues' offsets again, since Kafka forgets those that are a week old."""
        partitions = await self._catalog.partitions()
        async with self._committing:
            commits = await self._cluster.committed(partitions)
            # The offsets of a queue that another proxy reads may have moved on already.
            ours = {at: each for at, each in commits.items() if not self._claims.is_anothers(at[0])}
            await self._cluster.commit(ours)
