"""The promises hold under faults, and the test notices when they do not."""

import pytest

from tests.faults import scenario
from tests.faults.checker import check, describe
from tests.faults.schedule import Step, short_schedule

SEED = 1

pytestmark = pytest.mark.timeout(600)


def test_the_promises_hold(backend, tmp_path):
    away = "zeromq" if backend == "embedded" else "embedded"
    steps = short_schedule(SEED, backend, away)
    history = scenario.run(tmp_path, [backend, away], steps, SEED)
    violations = check(history)
    assert not violations, f"see {tmp_path}\n{describe(violations)}"
    assert len(history.faults) == len(steps)


def test_one_dropped_message_is_noticed(tmp_path):
    history = scenario.run(tmp_path, ["dropping"], [], SEED, grace=3)
    dropped = (tmp_path / "dropped").read_text()
    assert check(history) == [("lost", dropped)]


def test_an_early_confirmation_is_noticed(tmp_path):
    steps = [Step("kill-proxy", "hasty", delay=0, seconds=0)]
    history = scenario.run(tmp_path, ["hasty"], steps, SEED, grace=3)
    lost = [history.sends[detail] for kind, detail in check(history) if kind == "lost"]
    assert lost
    assert all(send.at < history.faults[0].ended for send in lost)
