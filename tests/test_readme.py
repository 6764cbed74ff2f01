"""The README's first commands do what it says."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from tests.brokers.base import accepts
from tests.support.proxy import Proxy, wait_until

ROOT = Path(__file__).parent.parent
PAGES = [
    ROOT / "README.md",
    *sorted((ROOT / "docs").rglob("*.md")),
    *sorted(ROOT.glob("examples/*/*.md")),
]


def test_the_quick_start_sends_a_message_and_makes_a_call(tmp_path):
    serve, use = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[:2]
    # As with no file, but on free ports and in a folder of the test's own.
    config = {
        "backends": {"local": {"url": "embedded:"}},
        "tenants": {"default": {"backend": "local"}},
    }
    unstarted = Proxy(config, tmp_path)
    env = os.environ | {"MQPROXY_CONFIG": str(unstarted.config_file)}
    server = subprocess.Popen(["sh", "-ec", serve], cwd=ROOT, env=env, start_new_session=True)
    try:
        wait_until(lambda: accepts(unstarted.ports["stomp"]) or server.poll() is not None, 100)
        output = subprocess.check_output(
            ["sh", "-ec", use], cwd=ROOT, env=env, text=True, timeout=60
        )
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()
    promised = re.findall(r"# prints (.*)", use)
    assert len(promised) == 3
    assert sorted(output.splitlines()) == sorted(promised)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
