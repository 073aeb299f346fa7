"""Checks on arguments that users pass."""

from __future__ import annotations

from typing import Any

from torch import nn


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")


def positive_int(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return int(value)


def ratio(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number in (0, 1], not {value!r}")
    if not 0 < value <= 1:
        raise ValueError(f"{name} must be in (0, 1], such as 0.8 for 80%, not {value}")
    return float(value)
