"""Training steps to measure: public architectures with random weights, sized for two CPU cores."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
import transformers as hf
from torch.utils.checkpoint import checkpoint


@dataclass
class Workload:
    model: torch.nn.Module  # `model(**inputs).loss` is what gets differentiated
    inputs: dict
    splits: bool = True  # whether the mean over micro-batches gives the same gradients

    def to(self, device):
        inputs = {name: tensor.to(device) for name, tensor in self.inputs.items()}
        return Workload(self.model.to(device).train(), inputs, self.splits)


def _tokens(batch, length):
    ids = torch.randint(1024, (batch, length))
    return {"input_ids": ids, "labels": ids.clone()}


def _images(batch, side):
    return {
        "pixel_values": torch.randn(batch, 3, side, side),
        "labels": torch.randint(10, (batch,)),
    }


def neox(layers=6, width=192):
    """A language model whose attention and MLP run side by side."""
    config = hf.GPTNeoXConfig(
        vocab_size=1024, hidden_size=width, intermediate_size=4 * width, num_hidden_layers=layers,
        num_attention_heads=3, use_cache=False,
    )  # fmt: skip
    return Workload(hf.GPTNeoXForCausalLM(config), _tokens(4, 384))


def llama(layers):
    """A language model that is so narrow that compiling is nearly all of its first steps."""
    config = hf.LlamaConfig(
        vocab_size=1024, hidden_size=64, intermediate_size=176, num_hidden_layers=layers,
        num_attention_heads=4, num_key_value_heads=2, use_cache=False,
    )  # fmt: skip
    return Workload(hf.LlamaForCausalLM(config), _tokens(4, 128))


class _LossOnly(torch.nn.Module):
    """A causal language model that does not return its logits."""

    def __init__(self, model):
        super().__init__()
        self.model, self.chunks = model, 0  # of the tokens, whose losses are checkpointed by hand

    def forward(self, input_ids, labels):
        if not self.chunks:
            return hf.modeling_outputs.CausalLMOutput(self.model(input_ids, labels=labels).loss)
        hidden = self.model.base_model(input_ids).last_hidden_state[:, :-1].flatten(0, 1)
        labels = labels[:, 1:].flatten()
        chunks = zip(hidden.chunk(self.chunks), labels.chunk(self.chunks), strict=True)
        total = sum(checkpoint(self._total, *chunk, use_reentrant=False) for chunk in chunks)
        return hf.modeling_outputs.CausalLMOutput(total / (labels != -100).sum())

    def _total(self, hidden, labels):
        return F.cross_entropy(self.model.lm_head(hidden), labels, reduction="sum")


def qwen():
    """One long sequence and a large vocabulary. The first half is a prompt, which the loss ignores."""
    config = hf.Qwen2Config(
        vocab_size=8192, hidden_size=192, intermediate_size=768, num_hidden_layers=4,
        num_attention_heads=6, num_key_value_heads=2, use_cache=False,
    )  # fmt: skip
    inputs = _tokens(1, 2048)
    inputs["labels"][:, :1024] = -100
    return Workload(_LossOnly(hf.Qwen2ForCausalLM(config)), inputs, splits=False)


class _Paired(hf.SiglipModel):
    def forward(self, **inputs):
        return hf.modeling_outputs.CausalLMOutput(super().forward(**inputs, return_loss=True).loss)


def siglip():
    """A loss over all pairs of a text and an image, which micro-batches would change."""
    tower = {"hidden_size": 96, "intermediate_size": 384, "num_hidden_layers": 3}
    tower["num_attention_heads"] = 2
    text = {**tower, "vocab_size": 1024, "bos_token_id": 0, "eos_token_id": 2}
    config = hf.SiglipConfig(text_config=text, vision_config={**tower, "image_size": 128})
    inputs = {
        "input_ids": torch.randint(1024, (64, 48)),
        "pixel_values": torch.randn(64, 3, 128, 128),
    }
    return Workload(_Paired(config), inputs, splits=False)


def dinov2():
    """A vision transformer with a gated MLP and layer scales."""
    config = hf.Dinov2Config(
        hidden_size=192, num_hidden_layers=6, num_attention_heads=3, use_swiglu_ffn=True,
        image_size=112, patch_size=8, num_labels=10,
    )  # fmt: skip
    return Workload(hf.Dinov2ForImageClassification(config), _images(8, 112))


def convnext():
    """Depthwise convolutions, and stages of unequal size."""
    config = hf.ConvNextConfig(num_stages=2, hidden_sizes=[48, 96], depths=[3, 5], num_labels=10)
    return Workload(hf.ConvNextForImageClassification(config), _images(16, 128))


def t5():
    """An encoder and a decoder, with dropout and a position bias that all layers share."""
    config = hf.T5Config(
        vocab_size=1024, d_model=128, d_kv=32, d_ff=512, num_layers=4, num_heads=4,
        decoder_start_token_id=0, use_cache=False,
    )  # fmt: skip
    return Workload(hf.T5ForConditionalGeneration(config), _tokens(8, 128))


def resnet():
    """Bottleneck blocks with BatchNorm."""
    config = hf.ResNetConfig(embedding_size=32, hidden_sizes=[128, 256, 512, 1024], num_labels=10)
    return Workload(hf.ResNetForImageClassification(config), _images(16, 128), splits=False)


class _Wide(torch.nn.Module):
    def __init__(self):
        super().__init__()
        layers = (
            torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.GELU()) for _ in range(8)
        )
        self.layers = torch.nn.Sequential(*layers).requires_grad_(False)
        self.scale = torch.nn.Parameter(torch.ones(1024))

    def forward(self, x):
        return hf.modeling_outputs.CausalLMOutput(loss=self.layers(self.scale * x).square().mean())


def wide():
    """Frozen wide layers, as in LoRA: matmuls that are dear for the size of their results."""
    return Workload(_Wide(), {"x": torch.randn(2048, 1024)})


class _Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.recur, self.gate = (torch.nn.Parameter(torch.randn(64, 64) / 8) for _ in range(2))

    def forward(self, xs):
        h = xs[0]
        for x in xs:
            h = (h @ self.recur + x).tanh() * (x @ self.gate).sigmoid()
        return hf.modeling_outputs.CausalLMOutput(loss=h.square().mean())


def rnn(steps):
    """A loop that Dynamo unrolls, with no module in it, and so with no blocks to split at."""
    return Workload(_Recurrent(), {"xs": torch.randn(steps, 256, 64)})


WORKLOADS = {
    build.__name__: build for build in (neox, qwen, siglip, dinov2, convnext, t5, resnet, wide)
}
