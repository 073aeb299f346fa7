"""Makes up a training batch for a Hugging Face model: of text, images, audio, or images and text."""

import inspect
from typing import Any, NamedTuple, TypeAlias

import torch

from remat._torch import dynamo
from remat.errors import RematError

Shape: TypeAlias = tuple[int | str, ...]
"""Its sizes are numbers, "batch" or "seq"."""

DEFAULT_SEQ = 512
_DEFAULT_SAMPLES = 160_000  # ten seconds of audio
_WHOLE_NUMBERS = "input_ids", "decoder_input_ids", "labels", "start_positions", "end_positions"
_LABELLED_BY_SAMPLE = "SequenceClassification", "ImageClassification", "AudioClassification"
_LABELLED_BY_TOKEN = "LM", "LMHeadModel", "ConditionalGeneration", "TokenClassification"


class Batch(NamedTuple):
    kwargs: dict[str, Any]
    has_loss: bool
    notes: list[str]


def made_up(model: Any, batch: int, seq: int | None, largest: str | None) -> Batch:
    """Returns the arguments of a call. The dimension to find the `largest` of is marked as dynamic."""
    takes = set(inspect.signature(model.forward).parameters)
    shapes = _inputs(model, takes)
    targets = _targets(model, takes)
    is_waveform = shapes.get("input_values") == ("batch", "seq")
    shapes |= targets
    has_length = any("seq" in shape for shape in shapes.values())
    if largest == "seq" and not has_length:
        raise ValueError(f'a {type(model).__name__} has inputs of one size. Pass largest="batch".')
    limit = _positions(model) if has_length and not is_waveform else None
    if seq and limit and seq > limit.most:
        raise ValueError(
            f"--seq {seq} is beyond the model's {limit.most} positions. Pass at most that, or raise "
            f"{limit.key} in its config."
        )
    default = _DEFAULT_SAMPLES if is_waveform else min(DEFAULT_SEQ, limit.most if limit else 2**31)
    sizes: dict[int | str, int] = {"batch": batch, "seq": seq or default}
    kwargs: dict[str, Any] = {}
    for name, shape in shapes.items():
        dtype = torch.long if name in _WHOLE_NUMBERS else model.dtype
        size = [sizes.get(each) or int(each) for each in shape]
        kwargs[name] = torch.empty(size, dtype=dtype, device="meta")
        if largest in shape:
            most = limit.most if limit and largest == "seq" else None
            dynamo.mark_dynamic(kwargs[name], shape.index(largest), most)
    kwargs |= {"return_loss": True} if "return_loss" in takes else {}
    notes = []
    if "pixel_values" in takes and "pixel_values" not in shapes:
        notes.append("an image's tokens count as text in --seq. The vision encoder is not run.")
    has_loss = "return_loss" in takes or bool(targets.keys() - {"decoder_input_ids"})
    return Batch(kwargs, has_loss, notes)


def _inputs(model: Any, takes: set[str]) -> dict[str, Shape]:
    config, name = model.config, model.main_input_name
    if {"input_ids", "pixel_values", "return_loss"} <= takes:  # a pair of encoders, such as CLIP
        return {"input_ids": ("batch", "seq"), "pixel_values": _image(config.vision_config)}
    if name == "input_ids":
        return {name: ("batch", "seq")}
    if name == "pixel_values":
        image = _image(getattr(config, "vision_config", None) or getattr(config, "encoder", config))
        return {name: image} | ({"input_ids": ("batch", "seq")} if "input_ids" in takes else {})
    if name == "input_features" and hasattr(config, "num_mel_bins"):  # as Whisper takes them
        return {name: ("batch", config.num_mel_bins, 2 * config.max_source_positions)}
    if name == "input_values" and hasattr(config, "num_mel_bins"):  # a spectrogram
        return {name: ("batch", config.max_length, config.num_mel_bins)}
    if name == "input_values":
        return {name: ("batch", "seq")}
    kind = type(model).__name__
    raise RematError(f"cannot make up the {name} that a {kind} takes. Pass module:function.")


def _image(config: Any) -> Shape:
    side = getattr(config, "image_size", None) or 224
    sides = (side, side) if isinstance(side, int) else side
    frames = [config.num_frames] if hasattr(config, "num_frames") else []
    return "batch", *frames, getattr(config, "num_channels", 3), *sides


def _targets(model: Any, takes: set[str]) -> dict[str, Shape]:
    """Returns the labels, if their shape is known. Without them, the loss is left outside the model."""
    kind = type(model).__name__
    decodes = model.config.is_encoder_decoder and "decoder_input_ids" in takes
    if "labels" in takes and kind.endswith(_LABELLED_BY_SAMPLE):
        return {"labels": ("batch",)}
    shapes: dict[str, Shape] = {"decoder_input_ids": ("batch", "seq")} if decodes else {}
    if "start_positions" in takes:
        shapes |= {"start_positions": ("batch",), "end_positions": ("batch",)}
    elif "labels" in takes and (kind.endswith(_LABELLED_BY_TOKEN) or model.can_generate()):
        shapes |= {"labels": ("batch", "seq")}
    return shapes


class _Positions(NamedTuple):
    most: int
    key: str


def _positions(model: Any) -> _Positions | None:
    """Returns how many tokens the model has positions for, and the entry of its config that says so."""
    config = model.config.get_text_config()
    for key in ("max_target_positions", "max_position_embeddings"):
        if (count := getattr(config, key, None) or 0) > 0:
            tables = (
                m for name, m in model.named_modules() if name.endswith("position_embeddings")
            )
            padding = getattr(
                next(tables, None), "padding_idx", None
            )  # RoBERTa counts from after it
            count -= 0 if padding is None else padding + 1
            return _Positions(count, config.attribute_map.get(key, key))
    return None
