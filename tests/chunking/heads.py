"""Language-model heads, each with another loss."""

import torch
import torch.nn.functional as F
from torch import nn


def flat(logits, ids, **options):
    return F.cross_entropy(logits.flatten(0, 1).float(), ids.flatten(), **options)


def z_loss(head, logits, ids):
    return flat(logits, ids) + 1e-2 * logits.float().logsumexp(-1).square().mean()


def distillation(head, logits, ids):
    with torch.no_grad():
        teacher = head.teacher(head.embed(ids))
    student = F.log_softmax(logits.flatten(0, 1) / 2, -1)
    return F.kl_div(student, teacher.flatten(0, 1).softmax(-1), reduction="batchmean")


def log_probabilities(head, logits, ids):
    return logits.log_softmax(-1).gather(-1, ids.unsqueeze(-1)).squeeze(-1)


def indexed(head, logits, ids):
    return -logits.flatten(0, 1).log_softmax(-1)[torch.arange(ids.numel()), ids.flatten()].mean()


def with_accuracy(head, logits, ids):
    return flat(logits, ids), (logits.argmax(-1) == ids).float().mean()


LOSSES = {
    "plain": lambda head, logits, ids: flat(logits, ids),
    "label smoothing": lambda head, logits, ids: flat(logits, ids, label_smoothing=0.1),
    "ignored indices": lambda head, logits, ids: flat(logits, ids.masked_fill(ids % 3 == 0, -100)),
    "class weights": lambda head, logits, ids: flat(logits, ids, weight=head.classes.float()),
    "soft-capping": lambda head, logits, ids: flat(3 * torch.tanh(logits / 3), ids),
    "z-loss": z_loss,
    "distillation": distillation,
    "per-token log-probabilities": log_probabilities,
    "shifted": lambda head, logits, ids: flat(logits[:, :-1].contiguous(), ids[:, 1:]),
    "after a prompt": lambda head, logits, ids: flat(logits[:, 2:-1], ids[:, 3:]),
    "classes second": lambda head, logits, ids: F.cross_entropy(logits.transpose(1, 2), ids),
    "indexed": indexed,
    "with accuracy": with_accuracy,
    "squared error": lambda head, logits, ids: F.mse_loss(logits, torch.ones_like(logits)),
}


class Head(nn.Module):
    def __init__(self, loss="plain", words=1024, width=8, tied=False):
        super().__init__()
        self.loss = LOSSES[loss]
        self.embed = nn.Embedding(words, width)
        self.out, self.teacher = nn.Linear(width, words), nn.Linear(width, words)
        self.register_buffer("classes", torch.rand(words))
        if tied:
            self.out.weight = self.embed.weight

    def forward(self, ids):
        return self.loss(self, self.out(self.embed(ids).tanh()), ids)


def tokens(batch=2, length=250):
    return torch.randint(1024, (batch, length))
