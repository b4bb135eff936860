"""Compares token ids, logits and greedy decoding with those of transformers, on distilgpt2 (a 350 MB download)
and on small folders with unusual config files."""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gpt2_folders
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPT = "The history of the printing press begins"
NEW_TOKENS = 50
PIECES = [
    *[
        "The",
        "quick",
        "tree",
        "unbelievably",
        "HTTPServer",
        "naïve",
        "e\u0301",
        "Straße",
        "Привет",
        "東京タワー",
        "안녕",
    ],
    *["مرحبا", "हिन्दी", "🙂", "👩‍👩‍👧", "2026", "3.14159", "٣٤", "½²", "'s", "'ll", "'RE", "’t", "don't", "''", "..."],
    *["!?", "a_b-c", "x = f(y[0]);", "<|endoftext|>", "<|endof", "\\", '"', "\0", "\x1c", "\x7f", "\ufeff", "=" * 70],
    *[" "] * 12,
    *["  ", "\n", "\n\n", "\r\n", "\t", " " * 9, "\u00a0", "\u0085", "\u180e", "\u200b", "\u2028", "\u3000"],
]


def varied_texts() -> list[str]:
    rng = random.Random(0)
    mixed = ["".join(rng.choices(PIECES, k=rng.randint(1, 30))) for _ in range(179)]
    noise = ["".join(chr(rng.randrange(0x800)) for _ in range(40)) for _ in range(20)]
    return ["", *mixed, *noise]


def check_folders(programs: Path) -> None:
    """The tests compare with the recorded results, so those are checked too."""
    cases = json.loads(gpt2_folders.CASES.read_text())
    for case in cases:
        with tempfile.TemporaryDirectory() as scratch:
            gpt2_folders.write_folder(case, Path(scratch))
            theirs = gpt2_folders.result_of(case, Path(scratch))
            limit = [] if case.get("own_length") else ["--max-tokens", str(gpt2_folders.NEW_TOKENS)]
            command = [str(programs / "tensordict"), "generate", scratch, "--prompt", gpt2_folders.PROMPT, *limit]
            assert subprocess.check_output(command).decode() == f"{gpt2_folders.PROMPT}{theirs['text']}\n", case["name"]
        assert (theirs["ids"], theirs["text"]) == (case["ids"], case["text"]), case["name"]
        assert torch.allclose(torch.tensor(theirs["logits"]), torch.tensor(case["logits"]), atol=2e-4), case["name"]
    print(f"config files: the same text from {len(cases)} changed folders")


def main() -> None:
    programs = Path(sys.argv[1])
    check_folders(programs)
    files = ["*config.json", "model.safetensors", "tokenizer*.json", "vocab.json", "merges.txt"]
    folder = snapshot_download("distilbert/distilgpt2", allow_patterns=files)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder).eval().requires_grad_(False)

    texts = varied_texts()
    prompt = torch.tensor([tokenizer.encode(PROMPT)])
    passage = torch.tensor([tokenizer.encode(PROMPT + " ".join(texts))[:200]])
    given = {f"texts.{i}": torch.tensor(list(text.encode()), dtype=torch.uint8) for i, text in enumerate(texts)}

    def generate() -> torch.Tensor:
        made: torch.Tensor = model.generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=NEW_TOKENS, do_sample=False
        )
        return made

    greedy = generate()
    our_seconds, their_seconds = [], []
    with tempfile.TemporaryDirectory() as scratch:
        source, result = (Path(scratch) / name for name in ("in.safetensors", "out.safetensors"))
        save_file(given | {"prompt": prompt, "passage": passage, "max_tokens": torch.tensor(NEW_TOKENS)}, source)
        for _ in range(3):
            subprocess.run([programs / "text_probe", folder, source, result], check=True)
            ours = load_file(result)
            our_seconds.append(ours["seconds"].item())
            start = time.perf_counter()
            generate()
            their_seconds.append(time.perf_counter() - start)

    wrong = [text for i, text in enumerate(texts) if ours[f"ids.{i}"].tolist() != tokenizer.encode(text)]
    print(f"token ids: equal on {len(texts) - len(wrong)} of {len(texts)} strings")
    assert not wrong, ascii(wrong[0])
    gap = (ours["logits"] - model(passage).logits).abs().max().item()
    print(f"logits: at most {gap:.1e} apart on {passage.numel()} tokens")
    assert gap <= 1e-3
    assert ours["greedy"].equal(greedy[:, prompt.numel() :])
    command = [str(programs / "tensordict"), "generate", folder, "--prompt", PROMPT, "--max-tokens", str(NEW_TOKENS)]
    assert subprocess.check_output(command).decode() == tokenizer.decode(greedy[0]) + "\n"
    print(f"greedy: {ours['greedy'].numel()} identical tokens, and the same text from `tensordict generate`")
    our_rate, their_rate = (NEW_TOKENS / statistics.median(seconds) for seconds in (our_seconds, their_seconds))
    print(f"tokens a second: {our_rate:.0f} here, {their_rate:.0f} in transformers")


if __name__ == "__main__":
    main()
