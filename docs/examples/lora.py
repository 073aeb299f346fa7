"""A LoRA fine-tune of distilgpt2 under Hugging Face's Trainer, as it is and under a budget."""

import copy
import tempfile
from pydoc_data.topics import topics

import peft
import torch
import transformers

import remat

MODEL = "distilbert/distilgpt2"
STEPS, BATCH, LENGTH = 4, 4, 256
BUDGET = "150MiB"


class MeasuringTrainer(transformers.Trainer):
    """Notes the peak of each step."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.peaks = []

    def training_step(self, *args, **kwargs):
        step, losses = super().training_step, []
        self.peaks.append(remat.measure(lambda: losses.append(step(*args, **kwargs))).peak_bytes)
        return losses[0]


def train(name, model, dataset, folder):
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=BATCH, max_steps=STEPS, learning_rate=1e-3,
        logging_steps=1, disable_tqdm=True,
    )  # fmt: skip
    trainer = MeasuringTrainer(model, arguments, train_dataset=dataset)
    trainer.remove_callback(transformers.PrinterCallback)
    print(f"training: {name}", flush=True)
    trainer.train()
    losses = " ".join(f"{entry['loss']:.4f}" for entry in trainer.state.log_history[:STEPS])
    print(f"  peak {trainer.peaks[-1] / 2**20:.0f} MiB, losses {losses}")


def main():
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, **no_dropout)
    text = "\n".join(topics.values())[:100_000]
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text).input_ids
    rows = torch.tensor(tokens[: STEPS * BATCH * LENGTH]).view(-1, LENGTH)
    dataset = [{"input_ids": row, "labels": row} for row in rows]

    lora = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
    plain = peft.get_peft_model(copy.deepcopy(base), lora)
    ours = copy.deepcopy(plain)
    remat.huggingface.compile_for_training(ours, budget=BUDGET, slicing=True)

    with tempfile.TemporaryDirectory() as folder:
        train("plain", plain, dataset, folder)
        train(f"remat, budget {BUDGET}", ours, dataset, folder)
        loaded = peft.PeftModel.from_pretrained(base, f"{folder}/checkpoint-{STEPS}")
    torch.testing.assert_close(loaded.state_dict(), ours.cpu().state_dict(), rtol=0, atol=0)
    print("Its checkpoint loads into a model that remat has not touched.")


if __name__ == "__main__":
    main()
