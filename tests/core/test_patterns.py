import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.core.patterns import PatternTree, is_pattern

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)


def dotted(words):
    return st.lists(st.sampled_from(words), min_size=1, max_size=5).map(".".join)


patterns = dotted(["a", "b", "", "*", "#", "#"])
keys = dotted(["a", "a", "b", "", "*", "#"])


def fits(pattern, key):
    """The definition, as slow as it likes."""
    match pattern:
        case []:
            return not key
        case ["#", *rest]:
            return any(fits(rest, key[skipped:]) for skipped in range(len(key) + 1))
        case [word, *rest]:
            return bool(key) and word in ("*", key[0]) and fits(rest, key[1:])


@pytest.mark.parametrize(
    ("pattern", "matching", "others"),
    [
        ("a.b", ["a.b"], ["a", "a.b.c", "a.bb"]),
        ("a.*", ["a.b", "a."], ["a", "a.b.c"]),
        ("a.#", ["a", "a.b", "a.b.c"], ["ab", "b.a"]),
        ("#.z.#.z", ["z.z", "a.z.b.c.z"], ["z", "z.z.a"]),
        ("a*", ["a*"], ["ab"]),
    ],
)
def test_wildcards_stand_for_whole_words(pattern, matching, others):
    tree = PatternTree()
    tree.add(pattern, "found")
    assert [key for key in matching + others if tree.match(key)] == matching
    assert is_pattern(pattern) == (matching != [pattern])


@seeded
@given(st.lists(st.tuples(patterns, st.integers(0, 3)), min_size=1, max_size=8), keys, st.data())
def test_matches_follow_every_addition_and_removal(entries, key, data):
    tree, held = PatternTree(), set()

    def check():
        expected = {value for pattern, value in held if fits(pattern.split("."), key.split("."))}
        assert sorted(tree.match(key)) == sorted(expected)
        assert bool(tree) == bool(held)

    for entry in entries:
        tree.remove(*entry)
        tree.add(*entry)
        held.add(entry)
        check()
    for entry in data.draw(st.permutations(entries)):
        tree.remove(*entry)
        held.discard(entry)
        check()


def test_a_pattern_full_of_hashes_does_not_backtrack():
    tree = PatternTree()
    tree.add("#.a." * 60 + "b", "found")
    started = time.process_time()
    assert tree.match("a." * 125 + "c") == ()
    assert tree.match("a." * 125 + "b") == ("found",)
    assert time.process_time() - started < 1
