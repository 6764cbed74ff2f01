"""The brokers keep to loopback, keep their data over a restart, and leave nothing behind."""

import ipaddress
import subprocess
import sys
import time
from pathlib import Path

import psutil
import psycopg
import pytest

from tests.brokers import KINDS, PostgreSQL
from tests.brokers.base import accepts
from tests.brokers.fetch import CHECKOUT


@pytest.mark.parametrize("name", KINDS)
def test_a_broker_listens_on_loopback_only(brokers, name):
    port = brokers.get(name).ports[KINDS[name].port_names[0]]
    listening = [each for each in psutil.net_connections() if each.status == psutil.CONN_LISTEN]
    owners = {each.pid for each in listening if each.laddr.port == port}
    hosts = {each.laddr.ip.removeprefix("::ffff:") for each in listening if each.pid in owners}
    assert hosts
    assert all(ipaddress.ip_address(host).is_loopback for host in hosts)


def test_data_outlives_a_crash_and_a_restart_but_not_a_stop(private_broker):
    broker = private_broker("postgresql")
    with psycopg.connect(broker.url) as database:
        database.execute("create table kept as select 7")
    broker.kill()
    assert not accepts(broker.ports["sql"])
    broker.start().restart()
    with psycopg.connect(broker.url) as database:
        assert database.execute("table kept").fetchall() == [(7,)]
    folder = broker.folder
    broker.stop()
    assert not folder.exists()
    assert not accepts(broker.ports["sql"])


def test_a_broker_ends_with_an_owner_that_was_killed(brokers):
    brokers.get("postgresql")  # Skips where it cannot be had.
    script = "import tests.brokers as b; print(b.PostgreSQL().start().folder, flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=CHECKOUT, text=True, **pipes
    ) as owner:
        broker = PostgreSQL.attach(Path(owner.stdout.readline().strip()))
        assert broker.running
        owner.kill()
    deadline = time.monotonic() + 20
    while broker.folder.exists():
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert not broker.running
