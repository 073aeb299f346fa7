"""Builds the model that a Hugging Face config describes, on the meta device."""

import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from remat.errors import RematError, in_one_line

_TASKS = (
    *("Seq2SeqLM", "SpeechSeq2Seq", "ImageTextToText", "MaskedLM", "CausalLM"),
    *("ImageClassification", "AudioClassification", "ZeroShotImageClassification"),
)
_TRACEABLE_ATTENTION = None, "eager", "sdpa"
_QUOTED_NUMBER = re.compile(r"-?\d+(\.\d*)?(e-?\d+)?")


class Built(NamedTuple):
    model: Any
    bits: int | None  # that the config stores its linear layers in
    notes: list[str]


def build(name: str, dtype: torch.dtype | None) -> Built:
    try:
        import transformers
    except ImportError as error:
        raise RematError(f"to read {name}, run: pip install transformers") from error
    transformers.logging.set_verbosity_error()
    entries = _read(transformers, name)
    notes = list(_drop_foreign_attention(entries))
    bits = _bits(entries.pop("quantization_config", None))
    try:
        config = _parsed(transformers, entries)
        for each in (config, config.get_text_config()):
            each.use_cache = False
        notes += _drop_chance(config)
        with torch.device("meta"):
            model = _model(transformers, config, dtype or config.dtype or torch.float32)
    except RematError:
        raise
    except Exception as error:  # a config of the wrong shape fails anywhere in the library
        raise RematError(f"cannot build {name}: {_cause(error, entries)}") from error
    return Built(model, bits, notes)


def _read(transformers: Any, name: str) -> dict[str, Any]:
    try:
        path = name if Path(name).is_file() else transformers.utils.cached_file(name, "config.json")
        entries = json.loads(Path(path).read_bytes())
    except Exception as error:  # the hub's client has classes of its own
        cause = in_one_line(error) if isinstance(error, ValueError) else "none was found."
        raise RematError(
            f"cannot read a model's config from {name!r}: {cause} MODEL is a Hugging Face id, a "
            "folder with a config.json, or module:function."
        ) from error
    kind = entries.get("model_type") if isinstance(entries, dict) else None
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise RematError(
            f"the config of {name} has model_type {kind!r}, which transformers "
            f"{transformers.__version__} does not know. Correct it, or pass module:function."
        )
    return entries


def _drop_foreign_attention(entries: dict[str, Any]) -> Iterator[str]:
    for key in ("attn_implementation", "_attn_implementation"):
        if entries.get(key) not in _TRACEABLE_ATTENTION:
            yield f"{key} is {entries.pop(key)!r} in the config, and is planned as PyTorch's sdpa."


def _drop_chance(config: Any) -> Iterator[str]:
    """Turns off what makes the graph depend on random draws. None of it raises the peak."""
    for key in ("layerdrop", "encoder_layerdrop", "decoder_layerdrop", "apply_spec_augment"):
        if value := getattr(config, key, None):
            setattr(config, key, type(value)())
            yield f"{key} is planned as if it were off. A real step has graph breaks for it."


def _bits(quantization: object) -> int | None:
    given = quantization if isinstance(quantization, dict) else {}
    return next((n for n in (4, 8) if given.get(f"load_in_{n}bit") or given.get("bits") == n), None)


def _parsed(transformers: Any, entries: dict[str, Any]) -> Any:
    """Goes through a file, since only `from_pretrained` converts the configs of older releases."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(entries))
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _model(transformers: Any, config: Any, dtype: torch.dtype) -> Any:
    named = (getattr(transformers, name, None) for name in config.architectures or ())
    if kind := next(filter(None, named), None):
        return kind._from_config(config, dtype=dtype)
    for task in _TASKS:
        if type(config) in (auto := getattr(transformers, f"AutoModelFor{task}"))._model_mapping:
            return auto.from_config(config, dtype=dtype)
    raise RematError(f"cannot tell how to train a {config.model_type} model. Pass module:function.")


def _cause(error: Exception, entries: dict[str, Any]) -> str:
    """Names the entry of a config that is to blame for an error, if one stands out."""
    for key, value in _flattened(entries):
        entry = f"its config has {json.dumps(key)}: {json.dumps(value):.60}"
        if isinstance(error, KeyError) and error.args == (value,):
            return f"{entry}, which transformers does not know. Correct it."
        if isinstance(value, str) and _QUOTED_NUMBER.fullmatch(value) and "version" not in key:
            return f"{entry}, a number in quotes. Remove them."
        if isinstance(value, int) and value <= 0 and re.search("_(size|heads)$", key):
            return f"{entry}, which has to be positive."
    return in_one_line(error)


def _flattened(entries: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in entries.items():
        if not isinstance(value, dict):
            yield key, value
        elif "label" not in key:
            yield from _flattened(value)
