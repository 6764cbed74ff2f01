"""The built-in broker: queues in memory and in one SQLite file per tenant."""

import hashlib
import re
from typing import Annotated

from pydantic import Field, NonNegativeInt

from proxy.backends.embedded.engine import Engine
from proxy.backends.urls import parse_options
from proxy.core.backend import Backend, BackendContext
from proxy.core.errors import Invalid
from proxy.core.topology import Model

MIB = 1024 * 1024
_LONGEST_FILE_NAME = 160


class Options(Model):
    memory_bytes: Annotated[int, Field(ge=MIB)] = 64 * MIB
    """What waiting messages may take before they move to disk."""
    min_free_bytes: NonNegativeInt = 32 * MIB
    """Disk space left alone, because even removing messages needs some."""


def create(context: BackendContext) -> Backend:
    if context.url.partition("?")[0] not in ("embedded:", "embedded://"):
        raise Invalid("url: write just embedded: here; its files lie under data_dir")
    options = parse_options(Options, context)
    folder = context.data_dir / "embedded" / _file_name(context.name)
    path = folder / f"{_file_name(context.tenant)}.sqlite"
    return Engine(path, options.memory_bytes, options.min_free_bytes, context.disk_limit)


def _file_name(name: str) -> str:
    """Different for different names, even where the file system ignores case."""
    escaped = re.sub(rb"[^a-z0-9_-]", lambda found: b"%%%02x" % found[0][0], name.encode())
    if len(escaped) > _LONGEST_FILE_NAME:
        return f"{escaped[:64].decode()}~{hashlib.sha256(escaped).hexdigest()}"
    return escaped.decode()
