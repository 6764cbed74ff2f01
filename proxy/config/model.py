"""The shape of the configuration file. What is left out has its default here."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from proxy.config.endpoint import Endpoint, parse_endpoint
from proxy.config.http import HttpSettings
from proxy.core.errors import Invalid
from proxy.core.passwords import check_hash
from proxy.core.permissions import compile_pattern
from proxy.core.settings import DialectName, Limits, TenantSettings, UserSettings
from proxy.core.topology import Model

STANDARD_PORTS = {"stomp": 61613, "amqp": 5672, "http": 15674, "admin": 61680}
"""The listeners of a configuration that lists none."""


def _beside_file(path: Path, info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get("folder", Path())
    return folder / path.expanduser()


def _fetch_secret(value: Any, info: ValidationInfo) -> Any:
    """Only the file may point at the environment or the disk: the admin API gives no context."""
    if not (info.context and isinstance(value, dict)):
        return value
    match value:
        case {"env": str(name)} if len(value) == 1:
            source, secret = f"the environment variable {name}", os.environ.get(name, "")
        case {"file": str(name)} if len(value) == 1:
            path = _beside_file(Path(name), info)
            try:
                source, secret = str(path), path.read_text("utf-8-sig").rstrip("\r\n")
            except OSError as error:
                raise ValueError(f"cannot read {path}: {error.strerror}") from None
            except UnicodeDecodeError:
                raise ValueError(f"{path} is not UTF-8") from None
        case _:
            raise ValueError('expected "text", { env = "NAME" } or { file = "path" }')
    if not secret:
        raise ValueError(f"{source} holds nothing")
    return secret


def _checked_by(check: Callable[[str], object]) -> AfterValidator:
    def validate(text: str) -> str:
        try:
            check(text)
        except Invalid as error:
            raise ValueError(str(error)) from None
        return text

    return AfterValidator(validate)


Secret = Annotated[str, BeforeValidator(_fetch_secret)]
PasswordHash = Annotated[Secret, _checked_by(check_hash)]
Permission = Annotated[str, _checked_by(compile_pattern)]
FilePath = Annotated[Path, AfterValidator(_beside_file)]
Label = Annotated[str, Field(pattern=r"^\w[\w.-]*$", max_length=60)]
"""The name of a tenant or a backend."""


class ServerTls(Model):
    cert_file: FilePath
    """PEM, with any intermediate certificates after the server's own."""
    key_file: FilePath | None = None
    client_ca_file: FilePath | None = None
    """Ask clients for a certificate from one of these authorities."""
    require_client_cert: bool = False

    @model_validator(mode="after")
    def _has_authority(self) -> Self:
        if self.require_client_cert and not self.client_ca_file:
            raise ValueError("require_client_cert needs client_ca_file")
        return self


class ListenerConfig(Model):
    protocol: Literal["stomp", "amqp", "http", "admin"]
    endpoint: str
    tenant: str | None = None
    """For clients that name no known tenant. If the file has only one, it is that one."""
    dialect: DialectName | None = None
    tls: ServerTls | None = None

    @field_validator("endpoint")
    @classmethod
    def _is_endpoint(cls, description: str) -> str:
        parse_endpoint(description)
        return description

    @property
    def place(self) -> Endpoint:
        return parse_endpoint(self.endpoint)


class BackendConfig(Model):
    """A broker. Keys other than `url` are options of its kind of backend."""

    model_config = ConfigDict(extra="allow")

    url: Secret = Field(repr=False)

    @property
    def scheme(self) -> str:
        return self.url.partition(":")[0]

    @property
    def options(self) -> dict[str, Any]:
        return self.model_extra or {}


class UserConfig(UserSettings):
    password: Secret | None = Field(default=None, repr=False)
    password_hash: PasswordHash | None = Field(default=None, repr=False)
    read: list[Permission] | None = None
    write: list[Permission] | None = None

    @model_validator(mode="after")
    def _has_one_password(self) -> Self:
        if self.password is not None and self.password_hash is not None:
            raise ValueError("give password or password_hash, not both")
        return self


class TenantConfig(TenantSettings):
    users: dict[str, UserConfig] = {}  # type: ignore[assignment]


class LogConfig(Model):
    level: Literal["debug", "info", "warning", "error"] = "info"
    format: Literal["text", "json"] = "text"


class Config(Model):
    data_dir: FilePath = Field(Path("data"), validate_default=True)
    control_store: Secret | None = Field(default=None, repr=False)
    log: LogConfig = LogConfig()
    limits: Limits = Limits()
    http: HttpSettings = HttpSettings()
    listeners: list[ListenerConfig] = [
        ListenerConfig.model_validate(
            {"protocol": protocol, "endpoint": f"tcp:{port}:interface=127.0.0.1"}
        )
        for protocol, port in STANDARD_PORTS.items()
    ]
    backends: dict[Label, BackendConfig] = {"local": BackendConfig(url="embedded:")}
    tenants: dict[Label, TenantConfig] = {}
    _file: Path | None = PrivateAttr(None)

    @model_validator(mode="before")
    @classmethod
    def _default_tenant(cls, data: dict[str, Any]) -> dict[str, Any]:
        if "tenants" in data or "backends" in data:
            return data
        return data | {"tenants": {"default": {"backend": "local"}}}

    @field_validator("control_store")
    @classmethod
    def _is_postgresql(cls, url: str) -> str:
        if not url.startswith(("postgresql://", "postgres://")):
            raise ValueError("expected postgresql://user:password@host/database, or leave it out")
        return url

    def model_post_init(self, context: Any) -> None:
        self._file = (context or {}).get("file")

    @property
    def file(self) -> Path | None:
        return self._file

    @property
    def folder(self) -> Path:
        """What relative paths are relative to."""
        return (self._file.parent if self._file else Path()).absolute()

    def default_tenant(self, listener: ListenerConfig) -> str | None:
        if listener.tenant is None and len(self.tenants) == 1:
            return next(iter(self.tenants))
        return listener.tenant
