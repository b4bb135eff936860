"""The recipe of configs/char_gpt_fast.yaml in eager PyTorch. Prints its step time, peak memory and loss as JSON."""

import argparse
import time
from pathlib import Path

import torch
import yaml
from char_gpt import CONTEXT, read_text, report
from torch import nn
from torch.nn import functional

CONFIG = yaml.safe_load((Path(__file__).parents[2] / "configs/char_gpt_fast.yaml").read_text())
MODEL, OPTIMIZER, TRAIN = CONFIG["model"], CONFIG["optimizer"], CONFIG["train"]
WIDTH, HEADS = MODEL["width"], MODEL["heads"]
BFLOAT16 = torch.cpu.get_capabilities().get("avx512_bf16", False)  # as `precision: auto` chooses


def norm(x: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=1e-5)


def linear(in_features: int, out_features: int, std: float) -> nn.Linear:
    layer = nn.Linear(in_features, out_features, bias=False)
    nn.init.normal_(layer.weight, 0, std)
    return layer


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        hidden = MODEL.get("hidden_width", 4 * WIDTH)
        self.qkv = linear(WIDTH, 3 * WIDTH, MODEL["init_std"])
        self.out = linear(WIDTH, WIDTH, 0)
        self.up = linear(WIDTH, hidden, MODEL["init_std"])
        self.down = linear(hidden, WIDTH, 0)
        rates = MODEL["rotary_base"] ** -(torch.arange(0, WIDTH // HEADS, 2) / (WIDTH // HEADS))
        angles = torch.outer(torch.arange(CONTEXT), rates)
        self.cos, self.sin = angles.cos(), angles.sin()

    def rotate(self, heads: torch.Tensor) -> torch.Tensor:
        first, second = heads.chunk(2, -1)
        return torch.cat([first * self.cos - second * self.sin, second * self.cos + first * self.sin], -1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(norm(x)).float().unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        with torch.autocast("cpu", enabled=False):  # On the CPU, attention's backward pass is slower in bfloat16.
            query, key = self.rotate(norm(query)), self.rotate(norm(key))
            mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        x = x + self.down(self.up(norm(x)).relu().square())
        return x


class Gpt(nn.Module):
    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, WIDTH)
        nn.init.normal_(self.tokens.weight, 0, MODEL["embedding_std"])
        self.blocks = nn.Sequential(*(Block() for _ in range(MODEL["decoder_layers"])))
        self.head = linear(WIDTH, vocab_size, 0)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """The mean loss on windows of CONTEXT + 1 tokens."""
        logits = self.head(norm(self.blocks(norm(self.tokens(windows[:, :-1])))))
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(args.seed)

    vocab_size, windows, held_out = read_text(args.text)
    model = Gpt(vocab_size)
    decay, steps = OPTIMIZER["weight_decay"], TRAIN["steps"]
    outer = [
        {"params": model.tokens.parameters(), "lr": OPTIMIZER["adamw_lr"]},
        {"params": model.head.parameters(), "lr": OPTIMIZER["groups"]["head"]["lr"]},
    ]
    optimizers = [
        torch.optim.Muon(model.blocks.parameters(), OPTIMIZER["lr"], decay, OPTIMIZER["momentum"]),
        torch.optim.AdamW(outer, betas=OPTIMIZER["betas"], weight_decay=decay, fused=True),
    ]
    schedules = [torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps - 1) for optimizer in optimizers]

    times = []
    for _ in range(steps):
        start = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=BFLOAT16):
            loss = model(windows[torch.randint(len(windows), (TRAIN["batch_size"],))])
        model.zero_grad()
        loss.backward()
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
        times.append(time.perf_counter() - start)
    report(model, held_out, times)


if __name__ == "__main__":
    main()
