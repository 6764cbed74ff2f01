import contextlib
import sqlite3
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.core.address import queue_address
from proxy.core.errors import Invalid
from proxy.core.message import Message, Typed
from proxy.core.selector import MAX_DEPTH, MAX_LENGTH, parse_selector

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)


def message(headers, **fields):
    return Message("id-1", queue_address("q"), headers, b"body", **fields)


ORDER = message(
    {
        "colour": "red",
        "count": "10",
        "small": "9",
        "price": "2.5",
        "urgent": "true",
        "quote": "it's",
        "code": "50%_off",
        "lines": "a\nb",
        "order-no": "7",
        "größe": "XL",
        "notes": "n",
        "int": 3,
        "flag": False,
        "byte": Typed("b", 5),
        "decimal": Typed("D", [2, 150]),
        "raw": b"bytes",
        "table": {"a": 1},
        "void": None,
        "correlation-id": "c1",
        "type": "order",
        "timestamp": "1700",
        "JMSXGroupID": "g",
    },
    expires=99,
)


def outcome(selector, subject=ORDER):
    """True, False or None, for unknown is what neither a selector nor its inverse selects."""
    prefix, colon, rest = selector.rpartition("props:")
    inverse = parse_selector(f"{prefix}{colon}NOT ({rest})")(subject)
    return True if parse_selector(selector)(subject) else False if inverse else None


TRUE = """
    colour = 'red' ; colour <> 'blue' ; colour != 'blue' ; 'red' = colour ; quote = 'it''s'
    count = 10 ; count = 10.0 ; count = '10' ; count > 9 ; count > small ; count >= 10 ; price < 3
    count = 0xA ; count = 012 ; count = 10L ; count = 1e1 ; price = 2.5f ; price > .5 ; count = 10.
    count + 2 * 3 = 16 ; (count + 2) * 3 = 36 ; count - 3 - 2 = 5 ; count / 4 = 2.5 ; count % 3 = 1
    -count % 3 = -1 ; - -count = +10 ; count-1 = 9 ; 9007199254740993 <> 9007199254740992
    count BETWEEN 10 AND 11 ; count NOT BETWEEN 1 AND 9 ; count between 1 and 20 and urgent
    count NOT BETWEEN 11 AND missing ; colour IN ('red', 'green') ; colour NOT IN ('blue')
    colour LIKE 'r_d' ; colour LIKE '%' ; colour LIKE 'r%e%d' ; colour NOT LIKE 'r'
    lines LIKE 'a_b' ; code LIKE '50!%!_%' ESCAPE '!' ; code LIKE '50\\%%' ESCAPE '\\'
    missing IS NULL ; void IS NULL ; colour IS NOT NULL ; table IS NOT NULL ; COLOUR IS NULL
    TRUE ; urgent ; urgent = TRUE ; NOT flag ; flag = false ; NOT NOT urgent ; notes = 'n'
    missing = 1 OR TRUE ; TRUE OR TRUE AND FALSE ; NOT FALSE AND TRUE ; größe = 'XL'
    int = 3 ; byte = 5 ; decimal = 1.5 ; raw = 'bytes' ; "order-no" = 7
    hyphenated_props:order-no = 7
    JMSPriority = 4 ; JMSCorrelationID = 'c1' ; JMSType = 'order' ; JMSMessageID = 'id-1'
    JMSTimestamp = 1700 ; JMSDeliveryMode = 'PERSISTENT' ; JMSExpiration = 99 ; JMSXGroupID = 'g'
    AMQPriority = 4 ; AMQDurable = 'DURABLE' ; AMQSize = 4 ; AMQTimestamp = 1700 ; AMQGroupID = 'g'
    AMQExpiration = 99 ; AMQUserID = 'id-1' ; convert_string_expressions:hyphenated_props:count > 9
"""
FALSE = """
    colour = 'RED' ; count = '10.0' ; count < small ; colour = 1 ; colour <> 1 ; colour > 1
    table = 1 ; flag = 0 ; urgent > FALSE ; colour = TRUE
    colour BETWEEN 1 AND 2 ; colour NOT BETWEEN 1 AND 2
    count BETWEEN 11 AND missing ; colour IN ('r', 'ed')
    int IN ('3') ; int LIKE '3'
    colour LIKE 'r.d' ; colour LIKE 're' ; colour LIKE 'red_' ; colour LIKE 're%ed' ; colour IS NULL
    missing = 1 AND FALSE ; (TRUE OR TRUE) AND FALSE ; flag
"""
UNKNOWN = """
    missing = 1 ; missing <> 'a' ; missing = missing ; colour = NULL ; void = 1 ; missing ; colour
    missing + 1 > 0 ; colour + 1 > 0 ; count / 0 > 0 ; count % 0 = 0 ; missing BETWEEN 1 AND 2
    missing IN ('a') ; missing NOT IN ('a') ; missing LIKE '%' ; missing NOT LIKE 'a'
    missing = 1 AND TRUE ; missing = 1 OR FALSE ; NOT missing ; order-no = 7
"""


@pytest.mark.parametrize(
    ("table", "expected"),
    [(TRUE, True), (FALSE, False), (UNKNOWN, None)],
    ids=["true", "false", "unknown"],
)
def test_selectors_have_three_outcomes(table, expected):
    selectors = [part.strip() for line in table.strip().splitlines() for part in line.split(";")]
    assert {s: outcome(s) for s in selectors} == dict.fromkeys(selectors, expected)


def test_fields_follow_the_message():
    selector = "JMSPriority = 0 AND JMSDeliveryMode = 'NON_PERSISTENT' AND JMSType IS NULL"
    assert parse_selector(selector)(message({"priority": "0"}, durable=False))
    assert not parse_selector(selector)(ORDER)


def test_an_empty_selector_selects_everything():
    assert parse_selector(" ")(ORDER)


@pytest.mark.parametrize(
    ("selector", "cause"),
    [
        ("a =", "ends too soon"),
        ("a = 'open", "character 5"),
        ("a == 1", "unexpected"),
        ("a = 1 b", "'b' at character 7"),
        ("a IN ()", "unexpected"),
        ("a = 1and b = 2", "unexpected"),
        ("and = 1", "unexpected"),
        ("__import__('os')", "unexpected"),
        ("1 + 1", "condition"),
        ("a AND 'b'", "condition"),
        ("'a' + 1 = 2", "numbers"),
        ("1 LIKE '1'", "text"),
        ("a LIKE 'b' ESCAPE ''", "one character"),
        ("a LIKE 'b!' ESCAPE '!'", "ends in"),
        ("a = 0x" + "f" * 20, "too large"),
        pytest.param("a" * (MAX_LENGTH + 1), f"limit of {MAX_LENGTH}", id="long"),
        pytest.param("NOT " * 2000 + "a", f"limit of {MAX_DEPTH}", id="deep"),
    ],
)
def test_a_bad_selector_is_refused_with_its_cause(selector, cause):
    with pytest.raises(Invalid, match=f"^selector: .*{cause}"):
        parse_selector(selector)


@pytest.mark.parametrize(
    ("selector", "selected"),
    [
        pytest.param("long LIKE '" + "%a" * 1000 + "%b'", False, id="like"),
        pytest.param("digits > 1 AND long > 1", False, id="digits"),
        pytest.param("digits" + " * 99999" * 1000 + " > 1", True, id="product"),
        pytest.param(" OR ".join(f"n = {n}" for n in range(700)), True, id="chain"),
        pytest.param("(" * 4000 + "n = 699" + ")" * 4000, True, id="brackets"),
        pytest.param("(" * 20 + "n = 699" + ") BETWEEN 1 AND 2" * 20, False, id="between"),
        pytest.param("n < " + "9" * 8000, True, id="literal"),
    ],
)
def test_no_selector_within_the_limits_is_slow(selector, selected):
    subject = message({"long": "a" * 60_000, "digits": "9" * 60_000, "n": "699"})
    started = time.process_time()
    assert parse_selector(selector)(subject) is selected
    assert time.process_time() - started < 2


def shapes(template, *parts):
    return st.tuples(*parts).map(lambda chosen: template.format(*chosen))


numbers = st.recursive(
    st.sampled_from(["x", "y", "0", "1", "2", "3.5"]),
    lambda inner: shapes("{} {} {}", inner, st.sampled_from("+-*"), inner) | shapes("-({})", inner),
    max_leaves=4,
)
maybe_not = st.sampled_from(["", "NOT"])
conditions = st.recursive(
    shapes("{} {} {}", numbers, st.sampled_from(["=", "<>", "<", "<=", ">", ">="]), numbers)
    | shapes("{} {} BETWEEN {} AND {}", numbers, maybe_not, numbers, numbers)
    | shapes("s {} LIKE '{}'", maybe_not, st.text("ab%_", max_size=5))
    | shapes("s {} IN ('a', 'ab')", maybe_not)
    | shapes("{} IS {} NULL", st.sampled_from("xys"), maybe_not),
    lambda inner: (
        shapes("{} {} {}", inner, st.sampled_from(["AND", "OR"]), inner)
        | shapes("{} ({})", maybe_not, inner)
    ),
    max_leaves=5,
)
cells = st.none() | st.integers(-3, 3)


@seeded
@given(conditions, cells, cells, st.none() | st.text("ab", max_size=5))
def test_outcomes_agree_with_an_sql_database(selector, x, y, s):
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        query = f"SELECT {selector} FROM (SELECT ? AS x, ? AS y, ? AS s)"
        [(expected,)] = database.execute(query, (x, y, s))
    assert outcome(selector, message({"x": x, "y": y, "s": s})) == expected


WORDS = "a table raw count ( ) , ' \" 'x' '%' 1 0 1e999 0x + - * / % = < NOT AND OR IS NULL IN LIKE"


@seeded
@given(st.lists(st.sampled_from(WORDS.split()), max_size=7).map(" ".join) | st.text(max_size=20))
def test_any_text_is_either_refused_or_gives_an_answer(text):
    with contextlib.suppress(Invalid):
        assert parse_selector(text)(ORDER) in (True, False)
