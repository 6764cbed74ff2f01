"""One spell of being connected: what waits on librdkafka's threads, and how it all ends."""

from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from confluent_kafka import KafkaError, KafkaException
from twisted.internet.defer import Deferred

from proxy.core import clock
from proxy.core.errors import Forbidden, Invalid, NotFound, ProxyError, Unauthorized, Unavailable

T = TypeVar("T")

REQUEST_SECONDS = 20
STEP_SECONDS = 3
"""The longest that one call may block a thread, and so delay the end of a link."""

_REFUSALS: dict[int, type[ProxyError]] = {
    KafkaError._AUTHENTICATION: Unauthorized,
    KafkaError.SASL_AUTHENTICATION_FAILED: Unauthorized,
    KafkaError.TOPIC_AUTHORIZATION_FAILED: Forbidden,
    KafkaError.GROUP_AUTHORIZATION_FAILED: Forbidden,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED: Forbidden,
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED: Forbidden,
    KafkaError.TOPIC_DELETION_DISABLED: Forbidden,
    KafkaError.UNKNOWN_TOPIC_OR_PART: NotFound,
    KafkaError.UNKNOWN_TOPIC_ID: NotFound,
    KafkaError._UNKNOWN_TOPIC: NotFound,
    KafkaError._UNKNOWN_PARTITION: NotFound,
    KafkaError._INVALID_ARG: Invalid,
    KafkaError.TOPIC_EXCEPTION: Invalid,
    KafkaError.INVALID_CONFIG: Invalid,
    KafkaError.INVALID_PARTITIONS: Invalid,
    KafkaError.INVALID_RECORD: Invalid,
    KafkaError.INVALID_REPLICATION_FACTOR: Invalid,
    KafkaError.INVALID_TIMESTAMP: Invalid,
    KafkaError.MSG_SIZE_TOO_LARGE: Invalid,
    KafkaError.POLICY_VIOLATION: Invalid,
    KafkaError.RECORD_LIST_TOO_LARGE: Invalid,
}


def translate(error: KafkaError, doing: str) -> ProxyError:
    return _REFUSALS.get(error.code(), Unavailable)(f"Kafka, {doing}: {error.str()}")


class Link:
    def __init__(self) -> None:
        self.error: ProxyError | None = None
        """Why it is over."""
        self.lost: Callable[[ProxyError], None] | None = None
        self._waiting: dict[Deferred[Any], None] = {}
        self._workers = ThreadPoolExecutor(3, "kafka-call")

    def check(self) -> None:
        if self.error is not None:
            raise Unavailable(str(self.error))

    def fail(self, error: ProxyError) -> None:
        if self.error is None:
            self.error = error
            if self.lost is not None:
                self.lost(error)
            for waiter in list(self._waiting):
                if not waiter.called:
                    waiter.errback(Unavailable(str(error)))

    def watch(self, waiter: Deferred[T]) -> Deferred[T]:
        """Have it fail if the link does. Whoever fires it must first see that it is not called."""

        def forget(result: Any) -> Any:
            del self._waiting[waiter]
            return result

        self._waiting[waiter] = None
        waiter.addBoth(forget)
        if self.error is not None and not waiter.called:
            waiter.errback(Unavailable(str(self.error)))
        return waiter

    async def wait(self, signal: clock.Signal) -> None:
        await self.watch(signal.wait())

    async def sleep(self, seconds: float) -> None:
        signal = clock.Signal()
        timer = clock.later(seconds, signal.fire)
        try:
            await self.wait(signal)
        finally:
            clock.cancel(timer)

    def result(self, future: Future[T]) -> Deferred[T]:
        return self.watch(on_reactor(future))

    def submit(self, blocking: Callable[[], T]) -> Future[T]:
        self.check()
        return self._workers.submit(blocking)

    def in_thread(self, blocking: Callable[[], T]) -> Deferred[T]:
        return self.result(self.submit(blocking))

    def run(self, work: Coroutine[Any, Any, None]) -> None:
        """Do background work that the link cannot do without."""

        async def guarded() -> None:
            try:
                await work
            except ProxyError as error:
                self.fail(Unavailable(str(error)))
            except Exception:
                self.fail(Unavailable("Kafka: unexpected error"))
                raise

        clock.spawn(guarded())

    def every(self, seconds: float, chore: Callable[[], Awaitable[None]]) -> None:
        """Do a chore for as long as the link lasts. If it fails, there is always a next time."""

        async def repeat() -> None:
            while True:
                await self.sleep(seconds)
                with suppress(ProxyError):
                    await chore()

        self.run(repeat())

    async def dispose(self, blocking: Callable[[], None]) -> None:
        """After `fail`: let the calls under way return, and then make a last one."""

        def finish() -> None:
            self._workers.shutdown(cancel_futures=True)
            blocking()

        last = ThreadPoolExecutor(1, "kafka-close")
        done = last.submit(finish)
        last.shutdown(wait=False)
        await on_reactor(done)


def on_reactor(future: Future[T]) -> Deferred[T]:
    waiter: Deferred[T] = Deferred()

    def finish(done: Future[T]) -> None:
        if waiter.called or done.cancelled():
            return
        if (error := done.exception()) is not None:
            waiter.errback(error)
        else:
            waiter.callback(done.result())

    reactor = clock.reactor()
    future.add_done_callback(lambda done: reactor.callFromThread(finish, done))
    return waiter


def cause(exception: KafkaException) -> KafkaError:
    error: KafkaError = exception.args[0]
    return error
