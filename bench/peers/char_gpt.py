"""The recipe of configs/char_gpt.yaml in PyTorch. Prints its step time, peak memory and loss as JSON."""

import argparse
import json
import math
import resource
import statistics
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

LAYERS, HEADS, WIDTH, CONTEXT, BATCH, WARMUP = 4, 4, 128, 64, 12, 100


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH, bias=False)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.feed_forward_norm = nn.LayerNorm(WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.qkv(self.attention_norm(x)).split(WIDTH, -1)
        query, key, value = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        x = x + self.down(functional.gelu(self.up(self.feed_forward_norm(x))))
        return x


class Gpt(nn.Module):
    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm = nn.LayerNorm(WIDTH, bias=False)
        for name, parameter in self.named_parameters():
            if parameter.dim() == 2:
                residual = name.endswith(("out.weight", "down.weight"))
                nn.init.normal_(parameter, 0, 0.02 / math.sqrt(2 * LAYERS) if residual else 0.02)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """The mean loss on windows of CONTEXT + 1 tokens."""
        hidden = self.norm(self.blocks(self.tokens(windows[:, :-1]) + self.positions.weight))
        logits = functional.linear(hidden, self.tokens.weight)
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def learning_rate(step: int, steps: int) -> float:
    if step < WARMUP:
        return 1e-3 * (step + 1) / WARMUP
    return 1e-4 + 9e-4 * (1 + math.cos(math.pi * (step - WARMUP) / (steps - WARMUP))) / 2


def read_text(path: Path) -> tuple[int, torch.Tensor, torch.Tensor]:
    """The size of the vocabulary, every window of the first nine tenths, and the tokens of the rest."""
    text = path.read_text(encoding="utf-8")
    ids = {symbol: i for i, symbol in enumerate(sorted(set(text)))}
    tokens = torch.tensor([ids[symbol] for symbol in text])
    train, held_out = tokens.tensor_split([len(tokens) * 9 // 10])
    return len(ids), train.unfold(0, CONTEXT + 1, 1), held_out


def report(model: nn.Module, held_out: torch.Tensor, times: list[float]) -> None:
    with torch.no_grad():
        batches = held_out.unfold(0, CONTEXT + 1, CONTEXT).split(BATCH)
        val_loss = sum(model(batch).item() * len(batch) for batch in batches) / sum(map(len, batches))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    count = sum(p.numel() for p in model.parameters())
    step_ms = 1e3 * statistics.median(times)
    print(json.dumps({"parameters": count, "step_ms": step_ms, "peak_rss_mb": peak, "val_loss": val_loss}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--mode", choices=["eager", "bfloat16", "compile"], default="eager")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)

    vocab_size, windows, held_out = read_text(args.text)
    model = Gpt(vocab_size)
    parameters = list(model.parameters())
    groups = [
        {"params": [p for p in parameters if p.dim() >= 2], "weight_decay": 0.1},
        {"params": [p for p in parameters if p.dim() < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    run = torch.compile(model) if args.mode == "compile" else model

    times = []
    for step in range(args.steps):
        start = time.perf_counter()
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(step, args.steps)
        with torch.autocast("cpu", torch.bfloat16, enabled=args.mode == "bfloat16"):
            loss = run(windows[torch.randint(len(windows), (BATCH,))])
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        times.append(time.perf_counter() - start)
    report(model, held_out, times)


if __name__ == "__main__":
    main()
