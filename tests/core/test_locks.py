from twisted.internet.defer import Deferred

from proxy.core.clock import gather, soon, within
from proxy.core.locks import Lock
from tests.support.reactor import in_reactor


def test_a_long_line_is_served_in_order_though_no_turn_takes_time():
    lock, first_turn, served = Lock(), Deferred(), []

    async def take_turn(number):
        async with lock:
            if number == 0:
                soon(lambda: first_turn.callback(None))
                await first_turn
            served.append(number)

    in_reactor(within, 10, gather(map(take_turn, range(2000))), "the line")
    assert served == list(range(2000))
