"""One line for each event, as `key=value` text or as JSON. What users wrote cannot break it."""

import json
import logging
import re
import sys
from datetime import UTC, datetime
from typing import Any

from twisted.logger import LogEvent, LogLevel, formatEvent, globalLogBeginner

from proxy.config.model import LogConfig

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_BARE = re.compile(r"[\w./:@+-]+")
_TWISTED_LEVELS = {
    LogLevel.warn: logging.WARNING,
    LogLevel.error: logging.ERROR,
    LogLevel.critical: logging.ERROR,
}


def _fields(record: logging.LogRecord, formatter: logging.Formatter) -> dict[str, Any]:
    fields = {key: value for key, value in vars(record).items() if key not in _STANDARD}
    if record.exc_info:
        fields["traceback"] = formatter.formatException(record.exc_info)
    return fields


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]


def _quoted(value: object) -> str:
    text = str(value)
    return text if _BARE.fullmatch(text) else json.dumps(text, ensure_ascii=not text.isprintable())


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = [f"{key}={_quoted(value)}" for key, value in _fields(record, self).items()]
        event = _printable(record.getMessage())
        return " ".join([_time(record), record.levelname.lower(), event, *fields])


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        head = {
            "time": _time(record),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
        }
        return json.dumps(head | _fields(record, self) | head, default=str)


def configure_logs(config: LogConfig) -> None:
    handler = logging.StreamHandler(sys.__stderr__)  # twistd wraps sys.stderr in its own log
    handler.setFormatter(JsonFormatter() if config.format == "json" else TextFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("proxy").setLevel(config.level.upper())


def capture_twisted_logs() -> None:
    observer: Any = _forward
    globalLogBeginner.beginLoggingTo([observer], redirectStandardIO=False)


def _forward(event: LogEvent) -> None:
    """Twisted's warnings and errors. Below that it reports every factory and request."""
    if level := _TWISTED_LEVELS.get(event["log_level"]):
        failure = event.get("log_failure")
        extra = {"traceback": failure.getTraceback()} if failure else {}
        logging.getLogger("twisted").log(level, "%s", formatEvent(event), extra=extra)
