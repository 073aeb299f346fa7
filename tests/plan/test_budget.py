import re

import pytest

from remat.budget import Bytes, Least, Share, parse_budget


@pytest.mark.parametrize(
    ("given", "meaning"),
    [
        (None, None),
        (5_000_000, Bytes(5_000_000)),
        ("6GiB", Bytes(6 * 2**30)),
        ("6 gb", Bytes(6 * 10**9)),
        ("1.5G", Bytes(3 * 2**29)),
        (" 512 MiB ", Bytes(2**29)),
        ("100 B", Bytes(100)),
        (0.4, Share(0.4)),
        (1.0, Share(1.0)),
        ("40%", Share(0.4)),
        ("min", Least()),
    ],
)
def test_each_spelling(given, meaning):
    assert parse_budget(given) == meaning


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        (6, 'did you mean "6GiB" or "6%"'),
        (6.0, 'did you mean "6GiB"'),
        ("6", 'did you mean "6GiB"'),
        (1, '"100%"'),
        (6e9, "did you mean 6000000000"),
        (0, "must be positive"),
        (-0.5, "must be positive"),
        ("-1GiB", "must be positive"),
        (float("nan"), "must be positive"),
        ("140%", "more than the whole"),
        ("six gigs", 'such as "6GiB"'),
        ("6 parsecs", "not understood"),
    ],
)
def test_a_bad_value_is_refused_with_advice(given, advice):
    with pytest.raises(ValueError, match=re.escape(advice)):
        parse_budget(given)


@pytest.mark.parametrize(("given", "advice"), [(True, '"min"'), (False, "None"), ([1], "a list")])
def test_a_bad_type_is_refused_with_advice(given, advice):
    with pytest.raises(TypeError, match=advice):
        parse_budget(given)
