"""`export FOLDER` writes the benchmark's programs and batches. `NAME THREADS STEPS` times training steps in PyTorch."""

import re
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import BertConfig, BertForSequenceClassification, ResNetConfig, ResNetForImageClassification


def workload(name: str) -> tuple[Any, dict[str, Tensor], Tensor]:
    torch.manual_seed(0)
    if name == "resnet18":
        resnet = ResNetConfig(layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512])
        resnet.num_labels = 10
        pictures = {"pixel_values": torch.randn(32, 3, 64, 64)}
        return ResNetForImageClassification(resnet), pictures, torch.randint(10, (32,))
    bert = BertConfig(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)
    mask = (torch.arange(64) < torch.randint(32, 65, (16, 1))).long()
    texts = {"input_ids": torch.randint(bert.vocab_size, (16, 64)), "attention_mask": mask}
    return BertForSequenceClassification(bert), texts, torch.randint(2, (16,))


class ActorCritic(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.actor, self.critic = (
            nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, width))
            for width in (2, 1)
        )

    def forward(self, obs: Tensor) -> dict[str, Tensor]:
        return {"logits": self.actor(obs), "value": self.critic(obs)}


def export(folder: Path) -> None:
    def save(name: str, model: nn.Module, inputs: dict[str, Tensor]) -> None:
        shapes = {key: {0: torch.export.Dim.AUTO} for key in inputs}
        torch.export.save(torch.export.export(model, (), inputs, dynamic_shapes=shapes), folder / f"{name}.pt2")

    for name in ("resnet18", "minilm"):
        model, inputs, label = workload(name)
        save(name, model.train(), inputs)
        save_file(inputs | {"label": label}, folder / f"{name}.safetensors")
    save("actor_critic", ActorCritic(), {"obs": torch.randn(2, 4)})


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def train(name: str, threads: int, steps: int) -> None:
    torch.set_num_threads(threads)
    idle = megabytes("VmRSS")
    model, inputs, label = workload(name)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5, fused=True)
    times = []
    for _ in range(steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(**inputs).logits, label).backward()
        optimizer.step()
        times.append(1000 * (time.perf_counter() - start))
    print(statistics.median(times), times[0], megabytes("VmHWM"), idle)


if __name__ == "__main__":
    if sys.argv[1] == "export":
        export(Path(sys.argv[2]))
    else:
        train(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
