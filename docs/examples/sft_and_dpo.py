"""Trains a LoRA adapter for distilgpt2 under TRL, plainly and then in a third of that peak."""

import tempfile
from pydoc_data.topics import topics

import datasets
import peft
import torch
import transformers
import trl

import remat

MODEL = "distilbert/distilgpt2"
STEPS, BATCH, WORDS = 3, 4, 64


def passages(count):
    words = [f" {word}" for word in " ".join(topics.values()).split()]
    return ["".join(words[start : start + WORDS]) for start in range(0, count * WORDS, WORDS)]


def sft(model, settings, **options):
    texts = passages(2 * STEPS * BATCH)
    data = {"text": [first + second for first, second in zip(texts[::2], texts[1::2], strict=True)]}
    dataset = datasets.Dataset.from_dict(data)
    return trl.SFTTrainer(model, trl.SFTConfig(**settings), train_dataset=dataset, **options)


def dpo(model, settings, **options):
    """The passage that follows a prompt is preferred to the one after that."""
    texts = passages(3 * STEPS * BATCH)
    data = {"prompt": texts[::3], "chosen": texts[1::3], "rejected": texts[2::3]}
    dataset = datasets.Dataset.from_dict(data)
    return trl.DPOTrainer(model, None, trl.DPOConfig(**settings), train_dataset=dataset, **options)


def train(make_trainer, folder, budget=None):
    """Prints the losses, and returns the highest peak of any step."""
    torch.manual_seed(0)
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, **no_dropout)
    settings = {
        "output_dir": folder, "per_device_train_batch_size": BATCH, "max_steps": STEPS,
        "learning_rate": 1e-3, "logging_steps": 1, "bf16": False, "disable_tqdm": True,
        "save_strategy": "no",
    }  # fmt: skip
    lora = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
    trainer = make_trainer(model, settings, peft_config=lora)
    trainer.remove_callback(transformers.PrinterCallback)
    if budget:
        compiler = "inductor" if torch.accelerator.is_available() else "aten"
        remat.huggingface.compile_for_training(trainer.model, budget=budget, compiler=compiler)

    step, peaks = trainer.training_step, []

    def measured_step(*args, **kwargs):
        losses = []
        peaks.append(remat.measure(lambda: losses.append(step(*args, **kwargs))).peak_bytes)
        return losses[0]

    trainer.training_step = measured_step
    trainer.train()
    name = f"{make_trainer.__name__}, {'remat' if budget else 'plain'}"
    losses = " ".join(f"{entry['loss']:.4f}" for entry in trainer.state.log_history[:STEPS])
    print(f"{name}: peak {max(peaks) / 2**20:.0f} MiB, losses {losses}", flush=True)
    return max(peaks)


def main():
    transformers.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        for make_trainer in (sft, dpo):
            train(make_trainer, folder, budget=train(make_trainer, folder) // 3)


if __name__ == "__main__":
    main()
