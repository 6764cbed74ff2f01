import subprocess
import sys

import pytest

from tests.brokers.fetch import CHECKOUT


@pytest.mark.parametrize("backends", [(), ("rabbitmq", "kafka")], ids=["as-is", "real-brokers"])
def test_the_example_runs(backend_url, backends):
    command = [sys.executable, CHECKOUT / "examples/http/run.py", *map(backend_url, backends)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert [line.strip() for line in result.stdout.splitlines() if line.startswith(" ")] == [
        'billing got {"invoice": 1}',
        'europe got "an order from Oslo"',
        'audit got "we are open"',
        'courier got "a rush parcel"',
        'billing got {"invoice": 2}',
        'again: {"invoice": 1}',
        'still kept: [{"invoice": 2}]',
    ]
