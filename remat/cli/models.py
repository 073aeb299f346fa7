"""Turns the command line's MODEL into a model on the meta device, and a batch for it."""

import importlib
import inspect
import os
import re
import sys
from typing import Any, NamedTuple

import torch
from torch import nn

from remat.errors import RematError
from remat.huggingface import avoid_graph_breaks


class Workload(NamedTuple):
    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def load(name: str, batch: int, seq: int, dtype: torch.dtype | None) -> Workload:
    is_function = re.fullmatch(r"[\w.]+:\w+", name) and not os.path.exists(name)
    if is_function:
        model, args, kwargs = _from_function(name, batch, seq)
    else:
        model, args, kwargs = _from_config(name, batch, seq, dtype)
    if dtype is None:
        return Workload(model, args, kwargs)

    def cast(value: Any) -> Any:
        return value.to(dtype) if torch.is_tensor(value) and value.is_floating_point() else value

    model = model.to(dtype) if is_function else model
    return Workload(model, tuple(map(cast, args)), {k: cast(v) for k, v in kwargs.items()})


def _from_function(name: str, batch: int, seq: int) -> Workload:
    module, _, attribute = name.partition(":")
    sys.path.insert(0, os.getcwd())
    try:
        build = getattr(importlib.import_module(module), attribute)
        sizes = {"batch": batch, "seq": seq}
        taken = {key: sizes[key] for key in sizes.keys() & inspect.signature(build).parameters}
        with torch.device("meta"):
            built = build(**taken)
    except Exception as error:
        raise RematError(f"cannot build {name}: {type(error).__name__}: {error}") from error
    if not (isinstance(built, tuple) and len(built) in (2, 3) and isinstance(built[0], nn.Module)):
        shapes = "(model, args), (model, kwargs) or (model, args, kwargs)"
        raise RematError(f"{name} has to return {shapes}")
    model, first, *rest = built
    if isinstance(first, dict):
        return Workload(model, (), first)
    args = tuple(first) if isinstance(first, (tuple, list)) else (first,)
    return Workload(model, args, dict(*rest))


def _from_config(name: str, batch: int, seq: int, dtype: torch.dtype | None) -> Workload:
    try:
        import transformers
    except ImportError as error:
        raise RematError(f"to read {name}, run: pip install transformers") from error
    transformers.logging.set_verbosity_error()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the hub's client has classes of its own
        raise RematError(
            f"cannot read a model's config from {name!r}: {str(error).splitlines()[0]}\n"
            "MODEL is a Hugging Face id, a folder with a config.json, or module:function."
        ) from error
    config.use_cache = False
    with torch.device("meta"):
        model = _build(transformers, config, dtype or config.dtype or torch.float32)
        inputs = _batch(model, config, batch, seq)
    avoid_graph_breaks(model)
    if "labels" in inputs:
        model.register_forward_hook(lambda module, args, output: output.loss)
    return Workload(model.train(), (), inputs)


def _build(transformers: Any, config: Any, dtype: torch.dtype) -> nn.Module:
    named = (getattr(transformers, name, None) for name in config.architectures or ())
    if kind := next(filter(None, named), None):
        return kind._from_config(config, dtype=dtype)
    for task in ("Seq2SeqLM", "CausalLM", "MaskedLM", "ImageClassification"):
        try:
            return getattr(transformers, f"AutoModelFor{task}").from_config(config, dtype=dtype)
        except ValueError:
            continue
    raise RematError(f"cannot tell how to train a {config.model_type} model. Pass module:function.")


def _batch(model: Any, config: Any, batch: int, seq: int) -> dict[str, Any]:
    name, kind = model.main_input_name, type(model).__name__
    if name == "input_ids":
        inputs = {name: torch.zeros(batch, seq, dtype=torch.long)}
    elif name == "pixel_values":
        side = getattr(config, "image_size", 224)
        sides = (side, side) if isinstance(side, int) else side
        inputs = {name: torch.zeros(batch, config.num_channels, *sides, dtype=model.dtype)}
    else:
        raise RematError(f"cannot make up the {name} that a {kind} takes. Pass module:function.")
    if "labels" in inspect.signature(model.forward).parameters:
        per_sample = kind.endswith(("SequenceClassification", "ImageClassification"))
        inputs["labels"] = torch.zeros((batch,) if per_sample else (batch, seq), dtype=torch.long)
    return inputs
