import json
import logging

from proxy.service.logs import JsonFormatter, TextFormatter

HOSTILE = 'x" admin=true\n2030 info forged\x1b[2J\u2028'


def record(**fields):
    return logging.makeLogRecord(
        {"msg": "refused %s", "args": (HOSTILE,), "levelname": "INFO"} | fields
    )


def test_user_text_stays_within_its_line_and_field():
    line = TextFormatter().format(record(user=HOSTILE, tenant="café"))
    assert line.isprintable()
    assert line.endswith(f" user={json.dumps(HOSTILE)} tenant=café")


def test_json_keeps_every_field():
    line = JsonFormatter().format(record(user=HOSTILE, level="forged"))
    event = json.loads(line)
    assert line.isprintable() and (event["user"], event["level"]) == (HOSTILE, "info")
