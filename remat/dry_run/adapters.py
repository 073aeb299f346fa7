"""Gives a copy of a model the LoRA layers that PEFT would, on the meta device."""

import copy
import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from remat.errors import RematError, in_one_line


def with_lora(model: nn.Module, lora: int | str | os.PathLike[str]) -> nn.Module:
    """Returns the copy. `lora` is a rank, for every linear layer, or the folder of a saved adapter."""
    try:
        import peft
    except ImportError as error:
        raise RematError("to plan for LoRA, run: pip install peft") from error
    if not isinstance(lora, int) and not Path(lora, "adapter_config.json").is_file():
        raise ValueError(f"{os.fspath(lora)!r} has no adapter_config.json. Pass a folder with one.")
    twin = on_meta(model)
    try:
        with torch.device("meta"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            peft.get_peft_model(twin, _config(peft, lora))  # which changes it in place
    except Exception as error:  # a config of the wrong shape fails anywhere in PEFT
        raise RematError(f"cannot add the adapter {str(lora)!r}: {in_one_line(error)}") from error
    return twin


def _config(peft: Any, lora: int | str | os.PathLike[str]) -> Any:
    if isinstance(lora, int):
        return peft.LoraConfig(r=lora, target_modules="all-linear")
    config = peft.PeftConfig.from_pretrained(os.fspath(lora), inference_mode=False)
    if config.is_prompt_learning:
        raise ValueError("it learns a prompt, and only adapters of layers can be planned")
    config.inference_mode = False  # which saving has turned on
    return config


def on_meta(model: nn.Module) -> nn.Module:
    empty = {id(buffer): buffer.to("meta") for buffer in model.buffers()}
    for weight in model.parameters():
        empty[id(weight)] = nn.Parameter(weight.to("meta"), weight.requires_grad)
    return copy.deepcopy(model, empty)
