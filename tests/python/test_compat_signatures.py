"""The check of the stage `upstream` notices each way in which a signature can move."""

import ast

import pytest

from check_upstream_signatures import differences


def ours(a, b=1, *, c=None, extra=0):
    pass


@pytest.mark.parametrize(
    ("theirs", "expected"),
    [
        ("a, b=1, *, c", []),
        ("a, b=1, out=None", ["lacks out"]),
        ("a, b=2", ["does not give b the default 2"]),
        ("a, b=1, c=None", ["does not take c as argument 2"]),
        ("b=1", ["does not take b as argument 0", "requires a"]),
    ],
)
def test_differences(theirs, expected):
    assert list(differences(ours, ast.parse(f"def f({theirs}): pass").body[0])) == expected
