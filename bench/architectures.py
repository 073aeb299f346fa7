"""Public architectures at their real widths and with a few layers, as they are trained on a GPU.

They have dropout, padded batches and odd sizes, and run under bfloat16 autocast.
"""

import torch
import transformers as hf

from bench.workloads import Workload

LAYERS = 4


class UnderAutocast(torch.nn.Module):
    """Returns only the loss, as a training loop keeps it."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        if getattr(model, "loss_type", "") is None:  # or transformers logs in mid-graph
            model.loss_function = model.loss_function

    def forward(self, **inputs):
        with torch.autocast("cuda", torch.bfloat16):
            return hf.modeling_outputs.CausalLMOutput(loss=self.model(**inputs).loss)


def _text(batch, length, *, padded=True):
    ids = torch.ones(batch, length, dtype=torch.long)
    lengths = length - 7 * torch.arange(batch)
    mask = {"attention_mask": (torch.arange(length) < lengths[:, None]).long()} if padded else {}
    return {"input_ids": ids, "labels": ids.clone(), **mask}


def _images(batch, side):
    labels = torch.ones(batch, dtype=torch.long)
    return {"pixel_values": torch.empty(batch, 3, side, side), "labels": labels}


def _classes():
    return {"num_labels": 1000, "problem_type": "single_label_classification"}


def gpt2():
    config = hf.GPT2Config(n_layer=2 * LAYERS, use_cache=False)
    return hf.GPT2LMHeadModel(config), _text(13, 1001)


def llama():
    """TinyLlama's widths."""
    config = hf.LlamaConfig(
        num_hidden_layers=LAYERS, hidden_size=2048, intermediate_size=5632, num_attention_heads=32,
        num_key_value_heads=4, attention_dropout=0.1, use_cache=False,
    )  # fmt: skip
    return hf.LlamaForCausalLM(config), _text(7, 2039, padded=False)


def neox():
    """Pythia-1B's widths."""
    config = hf.GPTNeoXConfig(
        num_hidden_layers=LAYERS, hidden_size=2048, intermediate_size=8192, num_attention_heads=8,
        hidden_dropout=0.1, attention_dropout=0.1, use_cache=False,
    )  # fmt: skip
    return hf.GPTNeoXForCausalLM(config), _text(9, 1531)


def mixtral():
    config = hf.MixtralConfig(num_hidden_layers=2, attention_dropout=0.1, use_cache=False)
    return hf.MixtralForCausalLM(config).bfloat16(), _text(9, 4001)


def bert():
    config = hf.BertConfig(num_hidden_layers=2 * LAYERS)
    return hf.BertForMaskedLM(config), _text(31, 509)


def roberta():
    config = hf.RobertaConfig(num_hidden_layers=LAYERS, max_position_embeddings=514, **_classes())
    inputs = _text(47, 383) | {"labels": torch.ones(47, dtype=torch.long)}
    return hf.RobertaForSequenceClassification(config), inputs


def t5():
    """T5-base's widths."""
    config = hf.T5Config(
        num_layers=LAYERS // 2, d_model=768, d_ff=3072, num_heads=12, decoder_start_token_id=0,
        use_cache=False,
    )  # fmt: skip
    inputs = _text(31, 509) | {"labels": torch.ones(31, 127, dtype=torch.long)}
    return hf.T5ForConditionalGeneration(config), inputs


def bart():
    config = hf.BartConfig(encoder_layers=LAYERS // 2, decoder_layers=LAYERS // 2, use_cache=False)
    inputs = _text(23, 1001) | {"labels": torch.ones(23, 141, dtype=torch.long)}
    return hf.BartForConditionalGeneration(config), inputs


def vit():
    config = hf.ViTConfig(
        num_hidden_layers=LAYERS, hidden_dropout_prob=0.1, attention_probs_dropout_prob=0.1,
        **_classes(),
    )  # fmt: skip
    return hf.ViTForImageClassification(config), _images(127, 224)


def swin():
    config = hf.SwinConfig(depths=[2, 2], num_heads=[3, 6], hidden_dropout_prob=0.1, **_classes())
    return hf.SwinForImageClassification(config), _images(61, 224)


def resnet():
    """ResNet-50's widths."""
    config = hf.ResNetConfig(depths=[2, 2, 2, 1], **_classes())
    return hf.ResNetForImageClassification(config), _images(127, 225)


def convnext():
    config = hf.ConvNextConfig(depths=[2, 2, 2, 1], drop_path_rate=0.1, **_classes())
    return hf.ConvNextForImageClassification(config), _images(127, 228)


def whisper():
    """Whisper-small's widths."""
    config = hf.WhisperConfig(
        encoder_layers=LAYERS // 2, decoder_layers=LAYERS // 2, d_model=768, encoder_ffn_dim=3072,
        decoder_ffn_dim=3072, encoder_attention_heads=12, decoder_attention_heads=12, dropout=0.1,
        use_cache=False,
    )  # fmt: skip
    labels = torch.ones(15, 101, dtype=torch.long)
    inputs = {"input_features": torch.empty(15, 80, 3000), "labels": labels}
    return hf.WhisperForConditionalGeneration(config), inputs


def ast():
    """The Audio Spectrogram Transformer."""
    config = hf.ASTConfig(num_hidden_layers=LAYERS, hidden_dropout_prob=0.1, **_classes())
    inputs = {
        "input_values": torch.empty(15, 1024, 128),
        "labels": torch.ones(15, dtype=torch.long),
    }
    return hf.ASTForAudioClassification(config), inputs


ARCHITECTURES = {
    build.__name__: build
    for build in (
        gpt2, llama, neox, mixtral, bert, roberta, t5, bart, vit, swin, resnet, convnext, whisper, ast
    )
}  # fmt: skip


def build(name, device):
    hf.logging.set_verbosity_error()
    with torch.device(device):
        model, inputs = ARCHITECTURES[name]()
    return Workload(UnderAutocast(model).train(), inputs)
