"""Declares the command's arguments, and checks each of them alone."""

import argparse
import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch

from remat.budget import MOST_BYTES, Bytes, parse_budget, parse_size

_DTYPES = {
    **dict.fromkeys(("float32", "fp32"), torch.float32),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16"), torch.float16),
}
_OPTIMIZERS = "adam", "adam8bit", "momentum", "momentum8bit", "sgd"
_LARGEST_COUNT = 2**24


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Exits with one line, where argparse would put all of the usage before it."""
        self.exit(2, f"remat: {message}\n")


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="remat", description="A rematerialization compiler.")
    summary = "show whether a training step fits, and at what cost, without running it"
    command = top.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "explain", help=summary, description=summary
    )
    command.add_argument(
        "model", metavar="MODEL", help="a Hugging Face id or folder, or module:function"
    )

    add = command.add_argument_group("the question").add_argument
    add("--batch", type=_count, default=1, help="samples in a pass, on each device (default: 1)")
    add("--seq", type=_count, help="tokens in a sample (default: 512)")
    add("--device", type=_device, help="to plan for, such as cuda (default: this machine's)")
    add(
        "--device-memory", type=_size, metavar="SIZE", help="all that the device has, such as 24GiB"
    )
    add("--budget", type=_budget, help="for the step alone: 40GiB, 50%%, or min")
    add("--largest", choices=("batch", "seq"), help="find the most that fits")

    add = command.add_argument_group("the training").add_argument
    add("--dtype", type=_dtype, help="of the weights, such as bfloat16 (default: the model's)")
    add("--autocast", type=_half, nargs="?", const=torch.bfloat16, metavar="DTYPE",
        help="compute in bfloat16, or in the dtype given")  # fmt: skip
    add("--optimizer", choices=_OPTIMIZERS, default="adam", help="(default: adam)")
    add("--accumulate", type=_count, nargs="?", const=2, default=1, metavar="PASSES",
        help="sum the gradients of several passes")  # fmt: skip
    add("--lora", type=_lora, metavar="RANK|FOLDER", help="train an adapter, and freeze the rest")
    add("--quantize", type=int, choices=(4, 8), help="the bits of frozen linear layers")
    add("--shards", type=_count, default=1, metavar="N", help="devices under FSDP2")

    add = command.add_argument_group("remat").add_argument
    add("--slicing", action="store_true", help="let the batch and wide tensors be sliced")
    add("--compiler", choices=("inductor", "aten"), default="inductor", help="(default: inductor)")

    add = command.add_argument_group("the output").add_argument
    add("--details", action="store_true", help="list every tensor, in full")
    add("--html", type=_writable, metavar="FILE", help="also write the report as a page")
    add("--json", action="store_true", help="print JSON in place of the text")
    return top


def _count(text: str) -> int:
    if not text.isdecimal() or not text.strip("0"):
        raise argparse.ArgumentTypeError(f"{text!r:.40} is not a positive whole number")
    if float(text) > _LARGEST_COUNT:
        raise argparse.ArgumentTypeError(f"{text:.40} is too large. Pass at most {_LARGEST_COUNT}")
    return int(text)


def _lora(text: str) -> int | str:
    return _count(text) if text.lstrip("-").isdecimal() else text


def _budget(text: str) -> int | float | str:
    return _checked(text, parse_budget)


def _size(text: str) -> int | float | str:
    return _checked(text, parse_size)


def _checked(text: str, parse: Callable[[Any], object]) -> int | float | str:
    """Returns the number or the text that the same argument would be in Python."""
    value: int | float | str = text
    with contextlib.suppress(ValueError):
        value = int(text) if text.isdecimal() else float(text)
    try:
        parse(value)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    if parse_budget(value) == Bytes(MOST_BYTES):
        raise argparse.ArgumentTypeError(f"{text:.40} is more than any device has")
    return value


def _dtype(text: str) -> torch.dtype:
    if text not in _DTYPES:
        raise argparse.ArgumentTypeError(f"{text!r} is none of float32, bfloat16 and float16")
    return _DTYPES[text]


def _half(text: str) -> torch.dtype:
    if _DTYPES.get(text) not in (torch.bfloat16, torch.float16):
        raise argparse.ArgumentTypeError(f"{text!r} is neither bfloat16 nor float16")
    return _DTYPES[text]


def _device(text: str) -> torch.device:
    try:
        return torch.device(text)
    except RuntimeError as error:
        message = f"{text!r} is not a device, such as cpu or cuda"
        raise argparse.ArgumentTypeError(message) from error


def _writable(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a file in a folder that exists")
    return path
