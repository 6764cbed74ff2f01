import itertools
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.wire.stomp import VERSIONS, FrameError, Parser, encode

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)


def parse(chunks, version="1.2", frame_bytes=1 << 30, header_bytes=1 << 16, header_count=100):
    """The frames in `chunks`, and the error that ended them if any."""
    parser = Parser(frame_bytes, header_bytes, header_count)
    parser.version = version
    frames = []
    try:
        for chunk in chunks:
            parser.feed(chunk)
            while batch := parser.read():
                frames += batch
    except FrameError as error:
        return frames, error
    return frames, None


def split(data, cuts):
    edges = [0, *sorted(cut % (len(data) + 1) for cut in cuts), len(data)]
    return [data[start:end] for start, end in itertools.pairwise(edges)]


def bytewise(data):
    return split(data, range(len(data)))


cuts = st.lists(st.integers(0, 1000), max_size=8)
# What each version can carry in a header's name, and in its value.
ALPHABETS = {
    "1.0": ("ac\\é %", "ac\\é :%"),
    "1.1": ("acn\\é :\n",) * 2,
    "1.2": ("acnr\\é :\n\r",) * 2,
}


@st.composite
def frames_of(draw, version):
    names, values = ALPHABETS[version]
    headers = draw(st.dictionaries(st.text(names, max_size=4), st.text(values), max_size=4))
    body = draw(st.binary(max_size=20) | st.sampled_from([b"\n\n", b"\r\n\r\n", b"\0\n\0"]))
    if 0 in body or draw(st.booleans()):
        headers["content-length"] = str(len(body))
    return draw(st.sampled_from(["SEND", "MESSAGE", "ACK"])), headers, body


@pytest.mark.parametrize("version", VERSIONS)
@seeded
@given(st.data(), st.sampled_from([b"", b"\n", b"\r\n\n"]), cuts)
def test_frames_survive_a_round_trip_split_anywhere(version, data, gap, cuts):
    frames = data.draw(st.lists(frames_of(version), max_size=3))
    wire = gap + b"".join(encode(*frame, version) + gap for frame in frames)
    for chunks in ([wire], split(wire, cuts), bytewise(wire)):
        assert parse(chunks, version) == (frames, None)


PIECES = [b"SEND\n", b"SEND\r\n", b"CONNECT\n", b"a:b\n", b"a:b\r\n", b"content-length:2\n", b"\n"]
PIECES += [b"\n\0", b"\r\n", b"\r", b"\0", b":", b"\\", b"\\c", b"\xff", b"xy", b"x" * 20]


@settings(seeded, max_examples=600)
@given(
    st.lists(st.sampled_from(PIECES), max_size=14).map(b"".join), st.sampled_from(VERSIONS), cuts
)
def test_any_bytes_read_the_same_however_they_are_split(wire, version, cuts):
    def outcome(chunks):
        frames, error = parse(chunks, version, frame_bytes=50, header_bytes=30, header_count=2)
        return frames, error is None

    assert outcome([wire]) == outcome(split(wire, cuts)) == outcome(bytewise(wire))


@seeded
@given(st.text(), st.text(), st.sampled_from(VERSIONS), st.sampled_from(["MESSAGE", "CONNECTED"]))
def test_no_header_can_forge_another_header_or_frame(name, value, version, command):
    headers = {f"n{name}:\n": f"{value}\0\r\n\nx:y", "last": "1"}
    [(_, read, body)], error = parse([encode(command, headers, b"body", version)], version)
    assert (len(read), read["last"], body, error) == (2, "1", b"body", None)


@pytest.mark.parametrize(
    ("version", "wire", "headers"),
    [
        ("1.2", b"SEND\na:1\na:2\n\n\0", {"a": "1"}),
        ("1.2", b"SEND\na:b:c\n\n\0", {"a": "b:c"}),
        ("1.2", b"SEND\n a : b \n\n\0", {" a ": " b "}),
        ("1.2", b"SEND\r\na:1\r\nb:\r\n\r\n\0", {"a": "1", "b": ""}),
        ("1.2", b"SEND\na\\c:\\\\c\\r\\n\n\n\0", {"a:": "\\c\r\n"}),
        ("1.1", b"SEND\na:1\r\nb:2\n\n\0", {"a": "1\r", "b": "2"}),
        ("1.0", b"SEND\na:c:\\tmp\\c\n\n\0", {"a": "c:\\tmp\\c"}),
        ("1.2", b"CONNECT\npasscode:a\\cb\\\n\n\0", {"passcode": "a\\cb\\"}),
    ],
)
def test_headers_read_as_the_specification_says(version, wire, headers):
    [(_, read, _)], _ = parse([wire], version)
    assert read == headers


@pytest.mark.parametrize(
    ("command", "version", "line"),
    [
        ("MESSAGE", "1.0", b"a:x:\\"),
        ("MESSAGE", "1.1", b"a:x\\c\\\\"),
        ("MESSAGE", "1.2", b"a:x\\c\\\\"),
        ("CONNECTED", "1.2", b"a:x:\\"),
    ],
)
def test_headers_are_escaped_only_where_the_reader_will_unescape(command, version, line):
    assert encode(command, {"a": "x:\\"}, b"", version).split(b"\n")[1] == line


def test_reading_stops_after_a_handshake_so_that_the_version_can_change():
    parser = Parser(1000, 1000, 10)
    parser.feed(b"CONNECT\n\n\0SEND\na:\\c\n\n\0")
    assert parser.read() == [("CONNECT", {}, b"")]
    parser.version = "1.2"
    assert parser.read() == [("SEND", {"a": ":"}, b"")]
    assert (parser.read(), parser.buffered) == ([], 0)


@pytest.mark.parametrize(
    ("wire", "cause", "receipt"),
    [
        (b"SEND\na:b\0", "blank line", None),
        (b"SEND\nreceipt:7\nodd\n\n\0", "no colon", "7"),
        (b"SEND\nreceipt:7\na:\\t\n\n\0", "undefined escape", "7"),
        (b"SEND\nreceipt:7\na:b\\\n\n\0", "undefined escape", "7"),
        (b"SEND\na:\xff\n\n\0", "UTF-8", None),
        (b"SEND\nreceipt:7\ncontent-length:-1\n\n\0", "content-length", "7"),
        (b"SEND\nreceipt:7\ncontent-length:" + b"9" * 30 + b"\n\n", "content-length", "7"),
        (b"SEND\nreceipt:7\ncontent-length:1\n\nab\0", "longer", "7"),
    ],
)
def test_a_bad_frame_is_refused_after_the_good_ones_before_it(wire, cause, receipt):
    frames, error = parse([b"ACK\n\n\0" + wire])
    assert frames == [("ACK", {}, b"")]
    assert cause in str(error)
    assert error.receipt == receipt


@pytest.mark.parametrize(
    ("limit", "fitting", "wire"),
    [
        ("frame_bytes", 16, b"SEND\n\n0123456789\0"),
        ("frame_bytes", 26, b"SEND\ncontent-length:3\n\nabc\0"),
        ("header_bytes", 8, b"SEND\na:b\n\n\0"),
        ("header_bytes", 9, b"SEND\r\na:b\r\n\r\n\0"),
        ("header_count", 3, b"SEND\na:1\na:2\nb:3\n\n\0"),
    ],
)
def test_limits_are_exact(limit, fitting, wire):
    for chunks in ([wire], bytewise(wire)):
        frames, error = parse(chunks, **{limit: fitting})
        assert (len(frames), error) == (1, None)
        frames, error = parse(chunks, **{limit: fitting - 1})
        assert frames == []
        assert str(fitting - 1) in str(error)


@pytest.mark.parametrize(
    ("start", "most"),
    [(b"SEND\ncontent-length:5000\n\n", 0), (b"SEND\n\n", 10), (b"SEND\na:", 2), (b"", 3)],
)
def test_a_limit_is_enforced_before_the_bytes_pile_up(start, most):
    _, error = parse([start] + [b"x" * 100] * most, frame_bytes=1000, header_bytes=200)
    assert "limit" in str(error)


@pytest.mark.parametrize("head", [b"SEND\n\n", b"SEND\ncontent-length:16000000\n\n"])
def test_a_large_body_in_small_pieces_takes_linear_time(head):
    started = time.process_time()
    [(_, _, body)], _ = parse([head, *[b"x" * 500] * 32_000, b"\0"])
    assert len(body) == 16_000_000
    assert time.process_time() - started < 2
