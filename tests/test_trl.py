"""TRL's trainers, against the same run without remat."""

import copy

import pytest
import tokenizers
import torch
import transformers

from remat.errors import RematError
from remat.huggingface import compile_for_training, fused_head
from tests.support import measure_steps

trl, datasets, peft = map(pytest.importorskip, ("trl", "datasets", "peft"))
pytestmark = pytest.mark.filterwarnings("error:remat")

WORDS, LENGTH = 2048, 64
BUDGET = 4 * LENGTH * WORDS * 4  # the logits of one batch
pads_heads = pytest.mark.skipif(
    trl.__version__.startswith("1.20."), reason="this TRL scores every row of a head"
)


def texts(length):
    return [" ".join(map(str, row)) + " " for row in torch.randint(1, WORDS, (8, length)).tolist()]


def tokenizer():
    words = tokenizers.models.WordLevel({str(word): word for word in range(WORDS)}, unk_token="0")
    inner = tokenizers.Tokenizer(words)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="0", pad_token="0"
    )


def sft(model, settings, **options):
    data = datasets.Dataset.from_dict({"text": texts(LENGTH)})
    return trl.SFTTrainer(model, trl.SFTConfig(**settings), train_dataset=data, **options)


def dpo(model, settings, **options):
    columns = {name: texts(LENGTH // 2) for name in ("prompt", "chosen", "rejected")}
    reference = None if options["peft_config"] else transformers.LlamaForCausalLM(model.config)
    data = datasets.Dataset.from_dict(columns)
    return trl.DPOTrainer(
        model, reference, trl.DPOConfig(**settings), train_dataset=data, **options
    )


def grpo(model, settings, **options):
    def reward(completion_ids, **_):
        return [ids[0] / WORDS for ids in completion_ids]

    config = trl.GRPOConfig(**settings, num_generations=2, max_completion_length=2)
    data = datasets.Dataset.from_dict({"prompt": texts(LENGTH)})
    return trl.GRPOTrainer(model, reward, config, train_dataset=data, **options)


def run(make_trainer, folder, has_adapter, order=None, padding=0):
    """Returns what two steps have logged, and their peaks."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=WORDS + padding, hidden_size=16, intermediate_size=32, num_hidden_layers=1,
        num_attention_heads=2, initializer_range=0.3,
    )  # fmt: skip
    if padding:
        config.unpadded_vocab_size = WORDS
    model = transformers.LlamaForCausalLM(config)
    if order == "remat first":
        compile_for_training(model, budget=BUDGET, compiler="aten")
    settings = {
        "output_dir": folder, "per_device_train_batch_size": 4, "max_steps": 2, "logging_steps": 1,
        "learning_rate": 0.01, "use_cpu": True, "bf16": False, "disable_tqdm": True,
        "save_strategy": "no",
    }  # fmt: skip
    adapter = peft.LoraConfig(task_type="CAUSAL_LM") if has_adapter else None
    trainer = make_trainer(model, settings, processing_class=tokenizer(), peft_config=adapter)
    if order == "TRL first":
        compile_for_training(trainer.model, budget=BUDGET, compiler="aten")
    peaks = measure_steps(trainer)
    trainer.train()
    logs = trainer.state.log_history[:2]
    return [
        {name: value for name, value in log.items() if "time" not in name} for log in logs
    ], peaks


@pytest.mark.parametrize(
    ("make_trainer", "has_adapter", "order", "padding"),
    [
        (sft, False, "TRL first", 0),
        (sft, True, "remat first", 0),
        (dpo, False, "remat first", 0),
        (dpo, True, "TRL first", 0),
        (grpo, False, "remat first", 0),
        pytest.param(sft, False, "TRL first", 256, marks=pads_heads),
    ],
)
def test_a_trainer_keeps_the_budget_and_logs_the_same(
    make_trainer, has_adapter, order, padding, tmp_path
):
    expected, plain_peaks = run(make_trainer, tmp_path, has_adapter, padding=padding)
    logs, peaks = run(make_trainer, tmp_path, has_adapter, order, padding)
    assert max(peaks) <= BUDGET < min(plain_peaks) / 3
    for log, plain_log in zip(logs, expected, strict=True):
        assert log == pytest.approx(plain_log, rel=1e-3, abs=1e-4)


def test_a_head_with_other_arguments_is_refused(tmp_path, monkeypatch):
    class LaterHead:
        @staticmethod
        def forward(ctx, hidden, weight, targets, bias): ...

    monkeypatch.setattr(trl.trainer.utils, "_ChunkedLogProbFunction", LaterHead)
    with pytest.raises(RematError, match=r"does not know the fused head of TRL.*pip install"):
        run(sft, tmp_path, False, "TRL first")


@pytest.mark.parametrize(
    ("cap", "has_bias", "vocab_size"),
    [(None, False, ()), (2.0, True, ()), pytest.param(None, True, (41,), marks=pads_heads)],
)
def test_the_head_in_plain_ops_is_trls(cap, has_bias, vocab_size):
    leaves = torch.randn(9, 8), torch.randn(50, 8), torch.randn(50)
    targets = torch.randint(min((50, *vocab_size)), (9,))
    wanted = "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"

    def results():
        hidden, weight, bias = inputs = [each.requires_grad_() for each in copy.deepcopy(leaves)]
        outputs = trl.trainer.utils._ChunkedLogProbFunction.apply(
            hidden,
            weight,
            bias if has_bias else None,
            targets,
            0.7,
            16,
            cap,
            1.5,
            wanted,
            None,
            None,
            *vocab_size,
        )
        (outputs[0] + outputs[1].square()).sum().backward()
        return outputs, [each.grad for each in inputs]

    expected = results()
    with fused_head.in_plain_ops():
        torch.testing.assert_close(results(), expected, rtol=1e-4, atol=1e-4)
