"""Downloads brokers into the checkout's cache."""

import fcntl
import hashlib
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
CACHE = CHECKOUT / ".brokers"

POM = """<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>mqproxy</groupId><artifactId>broker</artifactId><version>1</version>
  <dependencies>{}</dependencies>
</project>"""
DEPENDENCY = (
    "<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version></dependency>"
)


class Unavailable(Exception):
    """A broker cannot be had on this machine; the message says how to get it."""


@contextmanager
def locked(path):
    """Excludes other threads and processes that lock the same path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def conda_program(folder, package, program):
    """The path of `program`: conda-forge's, put in `folder`, or without conda the PATH's."""
    conda = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
    if conda:
        channel = ["--override-channels", "--channel", "conda-forge"]
        _fetch(folder, [conda, "create", "--yes", "--quiet", "--prefix", folder, *channel, package])
    found = shutil.which(program, path=folder / "bin") or shutil.which(program)
    if not found:
        raise Unavailable(f"install micromamba, mamba or conda, or put {program} on the PATH")
    return Path(found)


def maven_jars(name, artifacts):
    """A folder with the jars of these `group:artifact:version` and of all that they need."""
    if not (shutil.which("java") and shutil.which("mvn")):
        raise Unavailable("install Java 17 or later, and Maven")
    text = POM.format("".join(DEPENDENCY.format(*each.split(":")) for each in artifacts))
    folder = CACHE / name
    pom = CACHE / f"{name}.pom.xml"
    goal = ["dependency:copy-dependencies", "-DincludeScope=runtime", f"-DoutputDirectory={folder}"]
    # One at a time: Maven's local repository is not safe for several writers.
    with locked(CACHE / "maven.lock"):
        pom.write_text(text)
        _fetch(folder, ["mvn", "--batch-mode", "--quiet", "--file", pom, *goal], text)
    return folder


def npm_package(package, version):
    """The folder of an npm package."""
    if not shutil.which("npm"):
        raise Unavailable("install Node.js with npm")
    folder = CACHE / package.rpartition("/")[2]
    options = ["--prefix", folder, "--ignore-scripts", "--no-audit", "--no-fund"]
    _fetch(folder, ["npm", "install", *options, f"{package}@{version}"])
    return folder / "node_modules" / package


def _fetch(folder, command, recipe=""):
    """Fills `folder` by running `command`, unless the same download has finished before."""
    digest = hashlib.sha256(repr((command[1:], recipe)).encode()).hexdigest()
    finished = folder / f"fetched-{digest[:12]}"
    with locked(CACHE / f"{folder.name}.fetch.lock"):
        if finished.exists():
            return
        shutil.rmtree(folder, ignore_errors=True)
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            output = (result.stdout + result.stderr)[-2000:]
            raise Unavailable(f"make the download with {command[0]} work; it said:\n{output}")
        finished.touch()
