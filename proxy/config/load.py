"""Reading the configuration file."""

import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from proxy.config.explain import explain
from proxy.config.model import Config
from proxy.config.rules import check_listeners, check_tenants
from proxy.core.errors import Invalid, ProxyError


def load_config(file: Path | None) -> Config:
    """Raises `Invalid`, with one line for each fault. With no file, every default applies."""
    with blaming(file):
        folder = (file.parent if file else Path()).absolute()
        try:
            config = Config.model_validate(
                _read(file) if file else {}, context={"file": file, "folder": folder}
            )
        except ValidationError as error:
            raise Invalid("\n".join(map(": ".join, explain(error, Config)))) from None
        check_tenants(config.tenants, config.backends)
        check_listeners(config)
        return config


@contextmanager
def blaming(file: Path | None) -> Iterator[None]:
    """Put the file's name before each line of a refusal."""
    try:
        yield
    except ProxyError as error:
        if file is None:
            raise
        raise Invalid("\n".join(f"{file}: {line}" for line in str(error).split("\n"))) from None


def _read(file: Path) -> dict[str, Any]:
    try:
        data = tomllib.loads(file.read_text("utf-8-sig"))
    except OSError as error:
        raise Invalid(f"cannot read it: {error.strerror}") from None
    except UnicodeDecodeError:
        raise Invalid("it is not UTF-8; save it again in that encoding") from None
    except tomllib.TOMLDecodeError as error:
        raise Invalid(
            f"this is not TOML: {error}; text goes in straight quotes, 'single' if it has a \\"
        ) from None
    if not data:  # as a failed copy leaves it; the defaults would let anyone on this machine in
        raise Invalid("it holds no settings; to run on the defaults, name no file")
    return data
