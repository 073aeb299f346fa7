"""What remat raises, and what it warns with."""

import textwrap

import torch.utils.checkpoint


class RematError(RuntimeError):
    """The base of remat's own errors."""


class BudgetError(RematError):
    """No plan fits the budget. `least_bytes` is the smallest budget that can be met."""

    def __init__(self, message: str, least_bytes: int = 0) -> None:
        super().__init__(message)
        self.least_bytes = least_bytes


class BudgetWarning(UserWarning):
    """A step has exceeded its budget or may have, or the budget does not bind it."""


class PolicyError(RematError):
    """A policy raised, or demanded something that would give wrong gradients."""


class CheckpointError(RematError, torch.utils.checkpoint.CheckpointError):
    """A checkpointed region cannot be replayed as it ran in forward."""


class OffloadError(RematError):
    """An offloaded tensor could not be written or read back."""


class AnswerTypeError(TypeError):
    """A policy returned junk. Its own class tells it from a bug inside the compiler."""


def in_one_line(error: BaseException) -> str:
    """Returns another library's error as a sentence of moderate length."""
    text = textwrap.shorten(f"{type(error).__name__}: {error}", width=300, placeholder=" ...")
    return text if text.endswith((".", "?")) else f"{text}."
