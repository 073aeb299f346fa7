"""Fine-tunes a pretrained ResNet-50 with and without checkpointing, and compares what they leave."""

import copy

import torch
import transformers

from remat import CheckpointConfig, measure

MODEL = "microsoft/resnet-50"
STEPS, BATCH, SIDE = 4, 8, 128


def stripes():
    """Noisy images of horizontal or vertical stripes, and which each is."""
    labels = torch.randint(2, (BATCH,))
    wave = torch.sin(torch.arange(SIDE) / (1 + 3 * torch.rand(BATCH, 1, 1, 1)))
    images = torch.where(labels.view(-1, 1, 1, 1) == 0, wave, wave.transpose(2, 3))
    return {"pixel_values": images + 0.3 * torch.randn(BATCH, 3, SIDE, SIDE), "labels": labels}


def train(name, model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    losses = []

    def step(batch):
        loss = model(**batch).loss
        loss.backward()
        losses.append(f"{loss.item():.4f}")

    for batch in batches:
        peak = measure(lambda batch=batch: step(batch)).peak_bytes
        optimizer.step()
        optimizer.zero_grad()
    print(f"{name:14}peak {peak / 2**20:4.0f} MiB, losses {' '.join(losses)}")


def main():
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    plain = transformers.AutoModelForImageClassification.from_pretrained(
        MODEL, num_labels=2, ignore_mismatched_sizes=True
    ).train()
    checkpointed = copy.deepcopy(plain)
    CheckpointConfig.all().apply(checkpointed)

    batches = [stripes() for _ in range(STEPS)]
    train("plain", plain, batches)
    train("checkpointed", checkpointed, batches)
    torch.testing.assert_close(checkpointed.state_dict(), plain.state_dict(), rtol=0, atol=0)
    print(
        f"All weights and all {len(list(plain.buffers()))} BatchNorm buffers are equal, bit for bit."
    )


if __name__ == "__main__":
    main()
