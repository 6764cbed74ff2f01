"""Keeps the queues' progress on the broker: commits it, renews it and trims what lies behind it."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from proxy.backends.kafka.archive import Archive
from proxy.backends.kafka.catalog import Catalog
from proxy.backends.kafka.claims import Claims
from proxy.backends.kafka.cluster import Cluster, Commit, Partition, Topic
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

    @property
    def floors(self) -> list[int]:
        return [progress.floor for progress in self.progress]

    def replayable(self) -> dict[Partition, Commit]:
        """The commits whose loss would bring settled records back."""
        return {
            partition: _commit_of(progress)
            for partition, progress, start in zip(
                self.topic.partitions, self.progress, self.starts, strict=True
            )
            if progress.has_settled_any(start)
        }


class Ledger:
    def __init__(
        self, link: Link, cluster: Cluster, catalog: Catalog, claims: Claims, archive: Archive
    ) -> None:
        self._archive = archive
        self._link = link
        self._cluster = cluster
        self._catalog = catalog
        self._claims = claims
        self._uncommitted: set[Account] = set()
        self._untrimmed: dict[Topic, Account] = {}
        self._committing = Lock()
        self._trimming = Lock()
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
        if missing := [
            partition
            for partition, start, end in zip(partitions, starts, ends, strict=True)
            if partition not in commits and start < end
        ]:
            commits |= await self._archive.find(missing)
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
                partition: _commit_of(progress)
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
        commits = {
            partition: _commit_of(Progress(topic.id, end))
            for partition, end in zip(topic.partitions, ends, strict=True)
        }
        async with self._committing:
            await self._cluster.commit(commits)
        async with self._trimming:
            self._untrimmed.pop(topic, None)
            await self._archive.keep(commits)

    async def delete(self, topic: Topic) -> None:
        async with self._trimming:  # No trim may hit its successor.
            self._untrimmed.pop(topic, None)
            await self._cluster.delete(topic)
            await self._archive.forget(topic)

    async def trim(self) -> None:
        """See to it that nothing settled comes back, even if the commits expire.

        It is deleted if that can be done, and otherwise noted in the archive.
        """
        async with self._trimming:
            accounts, self._untrimmed = list(self._untrimmed.values()), {}
            with self._warning():
                await self._trim([each for each in accounts if each.floors != each.starts])
            if commits := {at: c for each in accounts for at, c in each.replayable().items()}:
                with self._warning():
                    await self._archive.keep(commits)

    async def _trim(self, accounts: list[Account]) -> None:
        unsure = [account for account in accounts if account.is_own is None]
        answers = await clock.gather(self._cluster.is_own(each.topic.name) for each in unsure)
        for account, is_own in zip(unsure, answers, strict=True):
            account.is_own = is_own
        own = {account.topic: account for account in accounts if account.is_own}
        # These offsets would destroy unread records in a topic that has been made again.
        for topic in await self._cluster.changed(own):
            del own[topic]
        if floors := {topic: account.floors for topic, account in own.items()}:
            await self._cluster.trim(
                {at: floors[topic][at[1]] for topic in floors for at in topic.partitions}
            )
        for topic, account in own.items():
            account.starts = floors[topic]

    @contextmanager
    def _warning(self) -> Iterator[None]:
        try:
            yield
        except ProxyError as error:
            self._link.check()
            log.warning("%s", error)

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


def _commit_of(progress: Progress) -> Commit:
    return Commit(progress.floor, progress.metadata())
