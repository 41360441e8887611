"""Small jobs, each unlike the others in a way that could trip a harness."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fsdp_impl.harness import Job


class Tied(nn.Module):
    """Integer inputs, a tied head, and sizes that no number of ranks divides."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(13, 11)
        self.block = nn.Sequential(nn.Linear(11, 17), nn.Tanh(), nn.Linear(17, 11))
        self.head = nn.Linear(11, 13, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        return self.head(x + self.block(x))


tied = Job(
    model=Tied,
    batch=lambda index: torch.randint(13, (2, 8)),
    loss=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]),
    units=lambda model: [model.block],
)


def conv_net():
    def stage(inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3), nn.BatchNorm2d(outputs), nn.ReLU())

    return nn.Sequential(
        stage(3, 7), nn.MaxPool2d(2), stage(7, 5), nn.Flatten(), nn.Dropout(0.3), nn.Linear(45, 4)
    )


# A bias before a BatchNorm has a gradient that is truly zero.
conv = Job(
    model=conv_net,
    batch=lambda index: {"image": torch.randn(4, 3, 12, 12), "label": torch.randint(4, (4,))},
    loss=lambda model, batch: F.cross_entropy(model(batch["image"]), batch["label"]),
    optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.05, momentum=0.9),
    units=lambda model: [model[0], model[2]],
)


@dataclass(frozen=True)
class Sample:
    x: torch.Tensor
    name: str


class Noisy(nn.Module):
    """Draws `randn`, which gives other numbers in float64; has frozen and checkpointed parts."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(6, 6).requires_grad_(False)
        self.encode, self.decode = nn.Linear(6, 10), nn.Linear(5, 6)

    def forward(self, sample):
        mean, scale = checkpoint(self.encode, self.frozen(sample.x), use_reentrant=False).chunk(
            2, 1
        )
        return {"x": self.decode(mean + scale.exp() * torch.randn_like(mean)), "mean": mean}


def noisy_loss(model, sample):
    output = model(sample)
    return F.mse_loss(output["x"], sample.x) + output["mean"].square().mean()


def two_groups(model):
    biases = [p for name, p in model.named_parameters() if name.endswith("bias")]
    others = [p for name, p in model.named_parameters() if not name.endswith("bias")]
    return torch.optim.RMSprop([{"params": biases, "lr": 0.02}, {"params": others}], lr=0.01)


noisy = Job(
    model=Noisy,
    batch=lambda index: Sample(torch.randn(16, 6), f"sample {index}"),
    loss=noisy_loss,
    optimizer=two_groups,
    units=lambda model: [model.encode, model.decode],
)


class Routed(nn.Module):
    """Ranks take different experts; one is never taken; the temperature has no dimensions."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(5, 5) for _ in range(4))
        self.temperature = nn.Parameter(torch.tensor(0.7))

    def forward(self, x, expert):
        return self.experts[expert](x) / self.temperature


routed = Job(
    model=Routed,
    batch=lambda index: (torch.randn(4, 5), index % 3),
    loss=lambda model, batch: model(*batch).square().mean(),
    units=lambda model: model.experts,
)

# This optimizer multiplies whole matrices, in bfloat16, so sharding changes its rounding.
muon = Job(
    model=lambda: nn.Sequential(nn.Linear(6, 9, False), nn.ReLU(), nn.Linear(9, 4, False)),
    batch=lambda index: torch.randn(8, 6),
    loss=lambda model, x: model(x).square().mean(),
    optimizer=lambda parameters: torch.optim.Muon(parameters),
)
