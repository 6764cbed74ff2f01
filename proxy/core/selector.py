"""JMS selectors: the SQL-92 subset in `selector.lark`, compiled to closures.

None stands for SQL's NULL and UNKNOWN alike. Most headers are text, so text is read as a number
or a truth value wherever it meets one.
"""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from lark import Lark, Token, Transformer, Tree, UnexpectedInput, UnexpectedToken, v_args
from lark.exceptions import VisitError

from proxy.core.errors import Invalid
from proxy.core.message import GROUP, Message, plain

MAX_LENGTH = 8192
MAX_DEPTH = 50

_Evaluate: TypeAlias = Callable[[Message], Any]

_PREFIXES = re.compile(r"(?:\s*(?:(?:no_)?convert_string_expressions|(?:no_)?hyphenated_props):)*")
_HYPHENATED_NAME = r"(?:[^\W\d]|\$)[\w$-]*"
_NUMERIC = re.compile(
    r"[+-]?(?:([0-9]{1,19})|(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)"
)
_TRUTHS = {"true": True, "false": False}
_LONG = 2**63


def parse_selector(text: str) -> Callable[[Message], bool]:
    """A test for messages. An empty selector selects them all."""
    if len(text) > MAX_LENGTH:
        raise _invalid(f"it is over the limit of {MAX_LENGTH} characters")
    prefixes = _PREFIXES.match(text)[0]  # type: ignore[index]
    expression = text[len(prefixes) :]
    if not expression.strip():
        return lambda message: True
    try:
        tree = _parser(hyphens=bool(re.search(r"\bhyphenated", prefixes))).parse(expression)
    except UnexpectedInput as error:
        if isinstance(error, UnexpectedToken) and error.token.type == "$END":
            raise _invalid("it ends too soon") from None
        at = len(prefixes) + (error.pos_in_stream or 0)
        raise _invalid(f"unexpected {text[at : at + 20]!r} at character {at + 1}") from None
    _check_depth(tree)
    try:
        evaluate = _condition(_Compiler().transform(tree))
    except VisitError as error:
        raise error.orig_exc from None
    return lambda message: evaluate(message) is True


def _invalid(reason: str) -> Invalid:
    return Invalid(f"selector: {reason}")


@functools.cache
def _parser(hyphens: bool) -> Lark:
    def allow_hyphens(terminal: Any) -> None:
        if hyphens and terminal.name == "NAME":
            terminal.pattern.value = _HYPHENATED_NAME

    # The basic lexer keeps keywords reserved wherever they stand.
    return Lark.open(
        "selector.lark", __file__, parser="lalr", lexer="basic", edit_terminals=allow_hyphens
    )


def _check_depth(tree: Tree[Token]) -> None:
    level = [tree]
    for _ in range(MAX_DEPTH):
        level = [child for node in level for child in node.children if isinstance(child, Tree)]
    if level:
        raise _invalid(f"it is nested over the limit of {MAX_DEPTH} levels")


# Values


def _number(value: Any) -> int | float | None:
    if isinstance(value, str):
        match = _NUMERIC.fullmatch(value)
        return match and (int(value) if match[1] else float(value))
    return value if type(value) in (int, float) else None


def _truth(value: Any) -> bool | None:
    if isinstance(value, str):
        return _TRUTHS.get(value.lower())
    return value if isinstance(value, bool) else None


def _compare(test: Callable[[Any, Any], bool], left: Any, right: Any) -> bool | None:
    if left is None or right is None:
        return None
    equality = test is operator.eq or test is operator.ne
    if isinstance(left, bool) or isinstance(right, bool):
        left, right = (_truth(left), _truth(right)) if equality else (None, None)
    elif not (isinstance(left, str) and isinstance(right, str)):
        left, right = _number(left), _number(right)
    elif not equality and None not in (numbers := (_number(left), _number(right))):
        left, right = numbers
    # JMS makes a comparison of unlike types false, not unknown.
    return left is not None and right is not None and test(left, right)


def _calculate(operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    if left is None or right is None:
        return None
    try:
        result = operation(left, right)
    except ArithmeticError:
        return None
    # Unbounded integers would let a long product cost any amount of time.
    return result if abs(result) < _LONG else float(result)


def _remainder(left: float, right: float) -> float:
    """Takes the dividend's sign, as in Java."""
    return abs(left) % abs(right) * (-1 if left < 0 else 1)


_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "=": operator.eq,
    "<>": operator.ne,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "%": _remainder,
}


def _like(pattern: str, escape: str | None) -> Callable[[str], object]:
    pieces = [""]
    characters = iter(pattern)
    for character in characters:
        if character == escape:
            escaped = next(characters, None)
            if escaped is None:
                raise _invalid("a LIKE pattern ends in its ESCAPE character")
            pieces[-1] += re.escape(escaped)
        elif character == "%":
            pieces.append("")
        else:
            pieces[-1] += "." if character == "_" else re.escape(character)
    first, *rest = pieces
    # The earliest place for a middle piece is never wrong, so an atomic group need not retry it.
    middle = "".join(f"(?>.*?{piece})" for piece in rest[:-1] if piece)
    last = f".*{rest[-1]}" if rest else ""
    return re.compile(first + middle + last, re.DOTALL).fullmatch


# Identifiers


def _header(name: str) -> _Evaluate:
    def read(message: Message) -> Any:
        value = message.headers.get(name)
        return value if value is None or type(value) is str else plain(value)

    return read


def _numeric_header(name: str, default: int) -> _Evaluate:
    read = _header(name)
    return lambda message: default if (number := _number(read(message))) is None else number


_FIELDS: dict[str, _Evaluate] = {
    "JMSCorrelationID": _header("correlation-id"),
    "JMSDeliveryMode": lambda message: "PERSISTENT" if message.durable else "NON_PERSISTENT",
    "JMSExpiration": operator.attrgetter("expires"),
    "JMSMessageID": operator.attrgetter("id"),
    "JMSPriority": _numeric_header("priority", 4),
    "JMSTimestamp": _numeric_header("timestamp", 0),
    "JMSType": _header("type"),
    "AMQDurable": lambda message: "DURABLE" if message.durable else "NON_DURABLE",
    "AMQExpiration": operator.attrgetter("expires"),
    "AMQGroupID": _header(GROUP),
    "AMQPriority": _numeric_header("priority", 4),
    "AMQSize": lambda message: len(message.body),
    "AMQTimestamp": _numeric_header("timestamp", 0),
    "AMQUserID": operator.attrgetter("id"),
}


# Compiling


class _Term(NamedTuple):
    evaluate: _Evaluate
    kind: type | None
    """bool, float or str, or None where only the message can tell."""


def _constant(value: Any, kind: type | None) -> _Term:
    return _Term(lambda message: value, kind)


def _condition(term: _Term) -> _Evaluate:
    evaluate = term.evaluate
    if term.kind not in (bool, None):
        raise _invalid("a number or a string stands where a condition belongs")
    return evaluate if term.kind else lambda message: _truth(evaluate(message))


def _operand(term: _Term) -> _Evaluate:
    evaluate = term.evaluate
    if term.kind not in (float, None):
        raise _invalid("arithmetic needs numbers")
    return evaluate if term.kind else lambda message: _number(evaluate(message))


def _junction(terms: tuple[_Term, ...], decisive: bool) -> _Term:
    """OR, which one true settles, or AND, which one false settles."""
    conditions = list(map(_condition, terms))

    def evaluate(message: Message) -> bool | None:
        result: bool | None = not decisive
        for condition in conditions:
            value: bool | None = condition(message)
            if value is decisive:
                return decisive
            if value is None:
                result = None
        return result

    return _Term(evaluate, bool)


def _inverted_if(negated: Token | None, term: _Term) -> _Term:
    if not negated:
        return term
    condition = _condition(term)
    return _Term(lambda message: None if (v := condition(message)) is None else not v, bool)


def _text_test(term: _Term, test: Callable[[str], object]) -> _Term:
    read = term.evaluate
    if term.kind not in (str, None):
        raise _invalid("IN and LIKE apply to text")

    def evaluate(message: Message) -> bool | None:
        value = read(message)
        return None if value is None else isinstance(value, str) and bool(test(value))

    return _Term(evaluate, bool)


def _unquote(token: str) -> str:
    return token[1:-1].replace(token[0] * 2, token[0])


@v_args(inline=True)
class _Compiler(Transformer[Token, _Term]):
    """One method for each rule of the grammar."""

    def disjunction(self, *terms: _Term) -> _Term:
        return _junction(terms, decisive=True)

    def conjunction(self, *terms: _Term) -> _Term:
        return _junction(terms, decisive=False)

    def inverse(self, negated: Token, term: _Term) -> _Term:
        return _inverted_if(negated, term)

    def comparison(self, left: _Term, symbol: str, right: _Term) -> _Term:
        test, first, second = _OPERATORS[symbol], left.evaluate, right.evaluate
        return _Term(lambda message: _compare(test, first(message), second(message)), bool)

    def between(self, term: _Term, negated: Token | None, low: _Term, high: _Term) -> _Term:
        read, lowest, highest = term.evaluate, low.evaluate, high.evaluate
        # JMS defines NOT BETWEEN as `< OR >`, which unlike types make false as well.
        tests = (operator.lt, operator.gt) if negated else (operator.ge, operator.le)
        decisive = bool(negated)

        def evaluate(message: Message) -> bool | None:
            value = read(message)
            ends = (
                _compare(tests[0], value, lowest(message)),
                _compare(tests[1], value, highest(message)),
            )
            return decisive if decisive in ends else None if None in ends else not decisive

        return _Term(evaluate, bool)

    def among(self, term: _Term, negated: Token | None, *strings: Token) -> _Term:
        return _inverted_if(negated, _text_test(term, set(map(_unquote, strings)).__contains__))

    def like(self, term: _Term, negated: Token | None, pattern: str, escape: str | None) -> _Term:
        escape = escape and _unquote(escape)
        if escape is not None and len(escape) != 1:
            raise _invalid("ESCAPE takes one character")
        return _inverted_if(negated, _text_test(term, _like(_unquote(pattern), escape)))

    def is_null(self, term: _Term, negated: Token | None) -> _Term:
        read = term.evaluate
        return _inverted_if(negated, _Term(lambda message: read(message) is None, bool))

    def sum(self, first: _Term, *rest: Any) -> _Term:
        start = _operand(first)
        steps = [(_OPERATORS[s], _operand(t)) for s, t in zip(rest[::2], rest[1::2], strict=True)]

        def evaluate(message: Message) -> Any:
            value = start(message)
            for operation, operand in steps:
                value = _calculate(operation, value, operand(message))
            return value

        return _Term(evaluate, float)

    product = sum

    def signed(self, sign: Token, term: _Term) -> _Term:
        return self.sum(_constant(0, float), sign, term)

    def number(self, token: Token) -> _Term:
        text = token.lower().removesuffix("l")
        if text.startswith("0x"):
            value: Any = int(text, 16)
        elif re.fullmatch("0[0-7]+", text):
            value = int(text, 8)
        else:
            return _constant(_number(text.rstrip("fd")), float)
        if value >= _LONG:
            raise _invalid(f"the number {text[:30]} is too large")
        return _constant(value, float)

    def string(self, token: Token) -> _Term:
        return _constant(_unquote(token), str)

    def true(self) -> _Term:
        return _constant(True, bool)

    def false(self) -> _Term:
        return _constant(False, bool)

    def null(self) -> _Term:
        return _constant(None, None)

    def name(self, name: str) -> _Term:
        return _Term(_FIELDS.get(name) or _header(str(name)), None)

    def quoted_name(self, token: Token) -> _Term:
        return self.name(_unquote(token))
