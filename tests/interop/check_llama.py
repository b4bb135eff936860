"""Compares token ids, logits, greedy text, speed and exported folders with transformers, on SmolLM2-135M-Instruct
(a 270 MB download) and on the tiny models of llama_folders.py."""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llama_folders
import torch
from check_gpt2 import varied_texts
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

PROGRAMS = Path(sys.argv[1])
PROMPT = "<|im_start|>user\nTell me the history of the printing press.<|im_end|>\n<|im_start|>assistant\n"
NEW_TOKENS = 100
PIECES = [
    *[
        "<|im_start|>",
        "<|im_end|>",
        "<|im_",
        "<s>",
        "</s>",
        "<tool>",
        "▁",
        "zebra",
        "the",
        "'Re",
        "'ſ",
        "!",
        "(",
        "\x04",
    ],
    *["7", "2026", "1234567", "３", "Ⅳ", "é", "e\u0301", "\u1100\u1161", "🇫🇷", "ไทย", " ", " ", "  ", "\n", "\r\n"],
]


def all_texts() -> list[str]:
    rng = random.Random(1)
    mixed = ["".join(rng.choices(PIECES, k=rng.randint(1, 20))) for _ in range(300)]
    return [*varied_texts(), *mixed]


def tensordict(*arguments: object) -> str:
    command = [str(part) for part in (PROGRAMS / "tensordict", *arguments)]
    return subprocess.run(command, check=True, capture_output=True).stdout.decode()


def probe(folder: Path, texts: list[str], prompt: torch.Tensor, new_tokens: int, mapped: bool) -> dict[str, Any]:
    given = {f"texts.{i}": torch.tensor(list(text.encode()), dtype=torch.uint8) for i, text in enumerate(texts)}
    given |= {"prompt": prompt, "passage": prompt.clone(), "max_tokens": torch.tensor(new_tokens)}
    with tempfile.TemporaryDirectory() as scratch:
        source, result = (Path(scratch) / name for name in ("in.safetensors", "out.safetensors"))
        save_file(given | ({"mapped": torch.tensor(True)} if mapped else {}), source)
        subprocess.run([PROGRAMS / "text_probe", folder, source, result], check=True)
        return {key: value.clone() for key, value in load_file(result).items()}


def compare(label: str, ours: Path, theirs: Path, texts: list[str], encode: Callable[[str], list[int]]) -> None:
    """`ours` is opened here, and `theirs` by transformers."""
    model, report = AutoModelForCausalLM.from_pretrained(theirs, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    passage = torch.tensor([encode(" ".join(texts))[: min(200, model.config.max_position_embeddings)]])
    gap = 0.0
    for mapped in (False, True):
        found = probe(ours, texts, passage, 0, mapped)
        wrong = [text for i, text in enumerate(texts) if found[f"ids.{i}"].tolist() != encode(text)]
        assert not wrong, f"{label}: other ids for {len(wrong)} texts, such as {wrong[0]!a}"
        gap = max(gap, (found["logits"] - model(passage).logits).abs().max().item())
    print(f"{label}: the same ids for {len(texts)} texts; logits at most {gap:.1e} apart on {passage.numel()} tokens")
    assert gap <= 1e-3


def compare_export(label: str, model: Path, scratch: Path, texts: list[str]) -> Any:
    exported = scratch / f"{label}_exported"
    tensordict("export", model, "--output", exported)
    tokenizer = AutoTokenizer.from_pretrained(exported)
    compare(f"{label}, exported", model, exported, texts, tokenizer.encode)
    return tokenizer


def check_tiny_folders(scratch: Path) -> None:
    """The tests compare with the recorded results, so those are checked too."""
    for name in [*llama_folders.NAMES, "gpt2"]:
        folder = llama_folders.FIXTURES / name
        tokenizer = AutoTokenizer.from_pretrained(folder)
        if name != "gpt2":
            recorded, live = json.loads((folder / "expected.json").read_text()), llama_folders.result_of(folder)
            assert torch.allclose(torch.tensor(recorded.pop("logits")), torch.tensor(live.pop("logits")), atol=1e-4)
            assert recorded == live, name
        compare(name, folder, folder, all_texts(), tokenizer.encode)
        exported = compare_export(name, folder, scratch, all_texts())
        assert (exported.eos_token, exported.chat_template) == (tokenizer.eos_token, tokenizer.chat_template), name


def check_characters(scratch: Path, text: Path) -> None:
    run = scratch / "characters"
    tensordict("train", "configs/char_gpt.yaml", f"data.path={text}", "train.steps=20", "--out", run)
    lines = text.read_text().splitlines()[:100]
    tokenizer = compare_export("characters", run, scratch, lines)
    assert all(tokenizer.decode(tokenizer.encode(line)) == line for line in lines)


def peak_bytes(*arguments: object) -> int:
    """Through a small process, since a child's peak starts from its parent's."""
    script = "import resource as r, subprocess as s, sys; s.check_output(sys.argv[1:]); print(r.getrusage(-1)[2])"
    command = [str(part) for part in (sys.executable, "-c", script, PROGRAMS / "tensordict", *arguments)]
    return int(subprocess.check_output(command)) * (1 if sys.platform == "darwin" else 1024)


def check_decoding(folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = torch.tensor([tokenizer.encode(PROMPT)])
    models = {dtype: AutoModelForCausalLM.from_pretrained(folder, dtype=dtype) for dtype in ("float32", "bfloat16")}

    def generate(dtype: str, count: int) -> torch.Tensor:
        options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": count, "eos_token_id": None}
        made: torch.Tensor = models[dtype].generate(prompt, **options)
        return made

    greedy = generate("float32", NEW_TOKENS)
    generate("bfloat16", 5)
    command = ["generate", folder, "--prompt", PROMPT, "--max-tokens", NEW_TOKENS]
    assert tensordict(*command) == tokenizer.decode(greedy[0]) + "\n"
    print(f"greedy: the same text of {NEW_TOKENS} tokens")

    seconds: dict[str, list[float]] = {}
    for _ in range(3):
        for dtype in models:
            found = probe(folder, [""], prompt, NEW_TOKENS, mapped=dtype == "bfloat16")
            assert found["greedy"].equal(greedy[:, prompt.numel() :])
            seconds.setdefault(f"here, {dtype} weights", []).append(found["seconds"].item())
            start = time.perf_counter()
            generate(dtype, NEW_TOKENS)
            seconds.setdefault(f"transformers, {dtype}", []).append(time.perf_counter() - start)
    for side, times in seconds.items():
        print(f"tokens a second, {side}: {NEW_TOKENS / statistics.median(times):.1f}")
    weights, peak, idle = (folder / "model.safetensors").stat().st_size, peak_bytes(*command), peak_bytes("--version")
    print(f"peak memory of generate: {peak / 1e6:.0f} MB, of which {idle / 1e6:.0f} MB is the program before it starts")
    print(f"the weights: {weights / 1e6:.0f} MB as stored, {2 * weights / 1e6:.0f} MB in float32")
    assert peak < 1.3 * 2 * weights
    assert peak - idle < 1.3 * weights


def check_fine_tuning(folder: Path, scratch: Path, text: Path) -> None:
    run = scratch / "tuned"
    data = [f"data.path={text}", "data.context=64", "data.validation=0.1"]
    before = json.loads(tensordict("eval", folder, *data, "--json"))["val_loss"]
    tensordict("train", folder, *data, "train.steps=12", "optimizer.warmup_steps=2", "optimizer.lr=2e-4", "--out", run)
    after = json.loads(tensordict("eval", run, "--json"))["val_loss"]
    print(f"fine-tuning: the held-out loss goes from {before:.3f} to {after:.3f} in 12 steps")
    assert after < before
    tokenizer = compare_export("SmolLM2, fine-tuned", run, scratch, all_texts())
    assert tokenizer.chat_template == AutoTokenizer.from_pretrained(folder).chat_template


def main() -> None:
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    files = ["*config.json", "model.safetensors", "tokenizer*.json", "special_tokens_map.json"]
    folder = Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files))
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        text = scratch / "text.txt"
        text.write_text(Path("docs/modules.md").read_text())
        check_tiny_folders(scratch)
        check_characters(scratch, text)
        # The model was trained with the rule for digits in tokenizer.json, which AutoTokenizer leaves out.
        reference, automatic = (
            Tokenizer.from_file(str(folder / "tokenizer.json")),
            AutoTokenizer.from_pretrained(folder),
        )
        compare("SmolLM2", folder, folder, all_texts(), lambda text: list(reference.encode(text).ids))
        others = [text for text in all_texts() if automatic.encode(text) != reference.encode(text).ids]
        assert all(any(character.isnumeric() for character in text) for text in others)
        print(f"AutoTokenizer differs from tokenizer.json on {len(others)} of the texts, all with numerals")
        check_decoding(folder)
        check_fine_tuning(folder, scratch, text)


if __name__ == "__main__":
    main()
