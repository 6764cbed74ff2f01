"""Background work behaves alike whether or not it ever has to wait."""

import pytest
from twisted.internet.defer import Deferred

from proxy.core.clock import gather, spawn
from proxy.core.errors import Invalid


async def _fail():
    raise Invalid("no luck")


def test_work_runs_up_to_its_first_wait_once_and_goes_on_with_the_result():
    answer, steps = Deferred(), []

    async def work():
        steps.append("started")
        steps.append(await answer)

    running = spawn(work())
    assert (steps, running.called) == (["started"], False)
    answer.callback("answered")
    assert (steps, running.called) == (["started", "answered"], True)


def test_cancelling_work_cancels_what_it_waits_for_and_logs_nothing(caplog):
    cancelled = []

    async def work():
        await Deferred(cancelled.append)

    spawn(work()).cancel()
    assert len(cancelled) == 1
    assert not caplog.records


@pytest.mark.parametrize("waits", [False, True])
def test_a_failure_is_logged_and_not_raised(caplog, waits):
    answer = Deferred()

    async def work():
        if waits:
            await answer
        await _fail()

    spawn(work())
    answer.callback(None)
    assert "no luck" in caplog.text


@pytest.mark.parametrize("others", [0, 2])
def test_gathering_raises_the_first_error_as_itself(others):
    errors = []
    work = gather([_fail(), *(Deferred() for _ in range(others))])
    Deferred.fromCoroutine(work).addErrback(errors.append)
    assert [each.type for each in errors] == [Invalid]
