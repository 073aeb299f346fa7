"""Parses the ways in which a user can write a memory budget."""

import math
import numbers
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeAlias


@dataclass(frozen=True)
class Bytes:
    count: int

    def __str__(self) -> str:
        return format_bytes(self.count)


@dataclass(frozen=True)
class Share:
    """A budget that is a fraction of the peak with no budget."""

    fraction: float

    def of(self, unbudgeted_peak: int) -> int:
        return int(self.fraction * unbudgeted_peak)

    def __str__(self) -> str:
        return f"{100 * self.fraction:g}%"


@dataclass(frozen=True)
class Least:
    def __str__(self) -> str:
        return "min"


@dataclass(frozen=True)
class Fit:
    """A budget of whatever memory the device has free."""

    def __str__(self) -> str:
        return "fit"


Budget: TypeAlias = Bytes | Share | Least | Fit | None

_USAGE = 'Pass a size such as "6GiB", a share such as 0.4 or "40%", "min", "fit", or None.'
_QUANTITY = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+))\s*(%|[a-z]*)", re.ASCII)
_UNITS = {"b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
# No step fits in fewer bytes than this, so such a number was meant in another unit.
_SMALLEST_PLAIN_INT = 1024
MOST_BYTES = 2**60  # more than any device has, so a larger budget means no more


def parse_budget(budget: object) -> Budget:
    if budget is None:
        return None
    if isinstance(budget, bool):
        meant = '"min"' if budget else "None"
        raise TypeError(f"budget={budget} is ambiguous: did you mean budget={meant}?")
    if isinstance(budget, numbers.Real):
        return _parse_number(budget)
    if isinstance(budget, str):
        return _parse_text(budget)
    raise TypeError(f"budget cannot be a {type(budget).__name__}. {_USAGE}")


def parse_size(size: object) -> int:
    """Returns the bytes of a device's memory, which is written as a budget in bytes is."""
    if not isinstance(parsed := parse_budget(size), Bytes):
        raise ValueError(f'{size!r} is not a size, such as "80GiB"')
    return parsed.count


def _parse_number(number: numbers.Real) -> Budget:
    if not 0 < number < math.inf:  # type: ignore[operator]
        raise ValueError(f"budget={number} must be positive and finite. {_USAGE}")
    amount = float(number if number < MOST_BYTES else MOST_BYTES)
    if isinstance(number, numbers.Integral):
        if amount >= _SMALLEST_PLAIN_INT:
            return Bytes(min(int(number), MOST_BYTES))
    elif amount <= 1:
        return Share(amount)
    raise ValueError(f"budget={number} is ambiguous: did you mean {_guesses(amount)}?")


def _parse_text(text: str) -> Budget:
    word = text.strip().lower()
    if word == "min":
        return Least()
    if word == "fit":
        return Fit()
    match = _QUANTITY.fullmatch(word)
    if not match or match[2] not in {"", "%", *_UNITS}:
        raise ValueError(f"budget={text!r} is not understood. {_USAGE}")
    amount, unit = min(Fraction(match[1]), Fraction(MOST_BYTES)), match[2]
    if amount <= 0:
        raise ValueError(f"budget={text!r} must be positive. {_USAGE}")
    if not unit:
        raise ValueError(f"budget={text!r} has no unit: did you mean {_guesses(float(amount))}?")
    if unit != "%":
        return Bytes(min(max(int(amount * _UNITS[unit]), 1), MOST_BYTES))
    if amount > 100:
        raise ValueError(f'budget={text!r} is more than the whole. Pass at most "100%", or None.')
    return Share(float(amount / 100))


def _guesses(amount: float) -> str:
    if amount >= _SMALLEST_PLAIN_INT:
        return f"{int(amount)}, an int, for that many bytes"
    if amount <= 1:
        return f'"{amount:g}GiB" or "{100 * amount:g}%"'
    return f'"{amount:g}GiB" or "{amount:g}{"%" if amount <= 100 else "MiB"}"'


def format_bytes(count: int) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if abs(count) >= 1024**power:
            return f"{count / 1024**power:.1f} {unit}"
    return f"{count} B"
