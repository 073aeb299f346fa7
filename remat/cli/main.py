"""Parses the command's arguments, runs it, and gives its output and exit status."""

import argparse
import contextlib
import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from remat.api import explain
from remat.budget import Bytes, format_bytes, parse_budget
from remat.cli.models import load
from remat.errors import BudgetError, RematError

_DTYPES = ("float32", "bfloat16", "float16")


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        _explain(options)
    except (RematError, ValueError, OSError) as error:
        print(f"remat: {error}".replace("slicing=True", "--slicing"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="remat", description="A rematerialization compiler.")
    summary = "show whether a training step fits, and at what cost, without running it"
    command = parser.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "explain", help=summary, description=summary
    )
    add = command.add_argument
    add("model", metavar="MODEL", help="a Hugging Face id or folder, or module:function")
    add("--batch", type=_count, default=1, help="samples in a step (default: 1)")
    add("--seq", type=_count, default=512, help="tokens in a sample (default: 512)")
    limit = command.add_mutually_exclusive_group().add_argument
    limit("--budget", type=_budget, help="for the step: 40GiB, 50%%, or min")
    limit("--device-memory", type=_size, metavar="SIZE", help="less weights and optimizer state")
    add("--device", type=_device, help="to plan for, such as cuda (default: this machine's)")
    add("--dtype", choices=_DTYPES, help="of the weights (default: the model's)")
    add("--optimizer", choices=("adam", "momentum", "sgd"), default="adam")
    add("--compiler", choices=("inductor", "aten"), default="inductor")
    add("--slicing", action="store_true", help="let wide tensors, such as logits, be sliced")
    add("--html", type=_writable, metavar="FILE", help="also write the report as a page")
    add("--json", action="store_true", help="print JSON in place of the table")
    return parser


def _explain(options: argparse.Namespace) -> None:
    from remat.dry_run import held_before

    started = time.monotonic()

    def progress(stage: str) -> None:
        print(f"[{time.monotonic() - started:3.0f} s] {stage}", file=sys.stderr, flush=True)

    with contextlib.redirect_stdout(sys.stderr):  # the model's own prints would spoil the JSON
        progress(f"building {options.model}")
        dtype = options.dtype and getattr(torch, options.dtype)
        model, args, kwargs = load(options.model, options.batch, options.seq, dtype)
        budget = options.budget
        if options.device_memory is not None:
            budget = _what_is_left(options.device_memory, *held_before(model, options.optimizer))
        passed = {n: getattr(options, n) for n in ("device", "optimizer", "compiler", "slicing")}
        report = explain(model, args, kwargs, budget=budget, progress=progress, **passed)
    print(json.dumps(report.to_dict()) if options.json else report)
    if options.html:
        options.html.write_text(report.to_html(), encoding="utf-8", errors="backslashreplace")


def _what_is_left(memory: int, weights: int, states: int) -> str:
    if memory <= weights + states:
        raise BudgetError(
            f"weights ({format_bytes(weights)}) and optimizer state ({format_bytes(states)}) leave "
            f"nothing of {format_bytes(memory)} for the step. Train fewer parameters, shard them, or "
            "try --dtype bfloat16 or --optimizer sgd."
        )
    return f"{memory - weights - states}B"


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _budget(text: str) -> int | float | str:
    value: int | float | str = text
    with contextlib.suppress(ValueError):
        value = int(text) if text.isdecimal() else float(text)
    try:
        parse_budget(value)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return value


def _size(text: str) -> int:
    size = parse_budget(_budget(text))
    if not isinstance(size, Bytes):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 80GiB")
    return size.count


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
