"""Installed away from the checkout, both launchers serve."""

import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.brokers.base import accepts
from tests.support.proxy import Proxy, wait_until

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def source(tmp_path):
    source = tmp_path / "source"
    for folder in ("proxy", "twisted"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("*cache*"))
    for file in ("setup.cfg", "pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / file, source)
    return source


def wheel(source):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", source / "dist", source)
    return next((source / "dist").glob("*.whl"))


def git_url(source):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "-m", "test"]):
        run("git", *identity, *step, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_installed_copy_serves_through_both_launchers(package, source, tmp_path):
    shipped = files(source / "proxy")
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    python, mqproxy = home / "bin/python", home / "bin/mqproxy"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", package(source))
    shutil.rmtree(source)
    # The libraries are borrowed. Their path files, which lead to the checkout, are not.
    [installed] = home.glob("lib/*/site-packages")
    (installed / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    options = {"cwd": tmp_path, "env": {"PATH": os.environ["PATH"]}}
    where = run(python, "-c", "import proxy; print(proxy.__file__)", **options)
    assert where.startswith(str(installed))
    assert files(installed / "proxy") == shipped

    proxy = Proxy({}, tmp_path / "run")
    config = ["--config", proxy.config_file]
    twistd = [python, "-c", "from twisted.scripts.twistd import run; run()", "-n", "mqproxy"]
    for launcher, request in [
        ([mqproxy, "run", *config], ["send", "/queue/q", "installed"]),
        ([*twistd, *config], ["send", "/queue/q", "again"]),
        (
            ["env", f"MQPROXY_CONFIG={proxy.config_file}", *twistd],
            ["tail", "/queue/q", "-n", "2", "--timeout", "20"],
        ),
    ]:
        with subprocess.Popen(launcher, **options) as server:
            try:
                wait_until(lambda: accepts(proxy.ports["stomp"]) or server.poll() is not None)
                output = run(mqproxy, *request, *config, **options)
            finally:
                server.terminate()
        assert server.returncode == 0
    assert output == "installed\nagain\n"

    on_asyncio = [*twistd[:-1], "--reactor=asyncio", "mqproxy", *config]
    refused = subprocess.run(on_asyncio, capture_output=True, text=True, check=False, **options)
    assert (refused.returncode, "asyncio reactor" in refused.stderr) == (1, True)


def files(folder):
    return {
        path.relative_to(folder)
        for path in folder.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
