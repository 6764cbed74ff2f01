"""Where the admin listener, and the commands that call it, find its token."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from proxy.core.errors import Invalid

VARIABLE = "MQPROXY_ADMIN_TOKEN"
_FILE = "admin-token"


def find_token(data_dir: Path) -> str:
    file = data_dir / _FILE
    try:
        token = os.environ.get(VARIABLE, "").strip() or file.read_text("utf-8-sig").strip()
    except OSError as error:
        raise Invalid(f"no admin token: set {VARIABLE}; {file}: {error.strerror}") from None
    if not token:
        raise Invalid(f"no admin token: {file} is empty; remove it, or set {VARIABLE}")
    return token


def ensure_token(data_dir: Path) -> str:
    if not os.environ.get(VARIABLE, "").strip() and not (data_dir / _FILE).exists():
        try:
            data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Linked into place whole, so that workers starting together agree on one.
            with tempfile.NamedTemporaryFile("w", dir=data_dir) as draft, suppress(FileExistsError):
                print(secrets.token_urlsafe(32), file=draft, flush=True)
                os.link(draft.name, data_dir / _FILE)
        except OSError as error:
            raise Invalid(f"data_dir: cannot write to {data_dir}: {error.strerror}") from None
    return find_token(data_dir)
