"""The example in examples/erp, run as its README says."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "erp"


@pytest.mark.parametrize(
    "backends",
    [(), ("rabbitmq", "kafka"), ("activemq", "zeromq"), ("artemis",)],
    ids=lambda names: "-".join(names) or "default",
)
def test_it_prints_what_its_readme_shows(backend_url, backends):
    command = [sys.executable, EXAMPLE / "run.py", *map(backend_url, backends)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert result.returncode == 0, result.stdout + result.stderr
    shown = re.search(r"```text\n(.*?)```", (EXAMPLE / "README.md").read_text(), re.DOTALL)[1]
    count = re.compile(r"[1-9]\d* orders")
    assert count.sub("N", result.stdout) == count.sub("N", shown)
