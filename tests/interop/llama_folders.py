"""Tiny random models of the Llama family, each with another kind of tokenizer, as transformers saves them.

The tests read these folders, and what transformers made of them, from tests/fixtures/transformer. To write them again,
run: tools/dev python tests/interop/llama_folders.py
"""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    LlamaConfig,
    LlamaTokenizer,
    PreTrainedTokenizerFast,
    Qwen2Config,
    Qwen2Tokenizer,
    logging,
)

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures/transformer"
NAMES = ["llama2", "llama3", "smol", "qwen2"]
PROMPT = "the tree has 2026 leaves"
NEW_TOKENS = 20
TEXTS = [
    "",
    " the tree's leaves, THEY'RE  there\n\n and we'll gather  12345 of\n\n6 them!\r\n  ",
    "naïve cafe\u0301 東京 🙂\u180e \u00a0\t½² ٣٤ end\x04end",
    "<s>one</s> two<|endoftext|><|endoftext <tool> x<tool>",
    "aaaaaaa thethethe zebra (zebra) ▁",
]
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)


def train_merges(splitter: Any, alphabet: list[str]) -> tuple[dict[str, int], list[tuple[str, str]]]:
    """Merges that cross the ends of words, so that another splitting gives other tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = splitter
    corpus = [PROMPT, TEXTS[1], "naïve café 東"] * 2 + ["  ", "\n\n", "12345", "34", "'RE", "!\r\n", "aaaa", " ("] * 5
    size = len(alphabet) + 70
    tokenizer.train_from_iterator(
        corpus, trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    )
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [(left, right) for left, right in model["merges"]]


def make_tokenizer(name: str) -> Any:
    if name == "llama2":
        pieces, merges = train_merges(pre_tokenizers.Metaspace(), [])
        tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces, "▁▁"]
        vocab = {token: i for i, token in enumerate(tokens)}
        return LlamaTokenizer(vocab=vocab, merges=[("▁", "▁"), *merges], add_bos_token=True)
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    # SmolLM2 has no token for this byte either.
    alphabet = [sign for sign in pre_tokenizers.ByteLevel.alphabet() if name != "smol" or sign != "Ą"]
    vocab, merges = train_merges(as_bytes, alphabet)
    if name == "qwen2":
        return Qwen2Tokenizer(vocab=vocab, merges=merges)
    vocab["Ġzebra"] = len(vocab)  # No merge leads to it.
    backend = Tokenizer(models.BPE(vocab, merges, ignore_merges=name == "llama3"))
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>"])
    if name == "llama3":
        steps = [pre_tokenizers.Split(Regex(LLAMA3_WORDS), "isolated"), as_bytes]
        backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", backend.token_to_id("<s>"))])
    else:
        steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def write_folder(name: str, folder: Path) -> None:
    tokenizer = make_tokenizer(name)
    tokenizer.add_tokens(["<tool>"])
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}<tool>{% endfor %}"
    waves = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
    own: dict[str, dict[str, Any]] = {
        "llama2": {"attention_bias": True, "mlp_bias": True, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
        "llama3": {"head_dim": 8, "rope_parameters": {"rope_type": "llama3", "rope_theta": 50, "factor": 8.0} | waves},
        "smol": {"tie_word_embeddings": True, "rms_norm_eps": 0.01},
        "qwen2": {"rope_parameters": {"rope_type": "default", "rope_theta": 100}},
    }
    config = (Qwen2Config if name == "qwen2" else LlamaConfig)(
        vocab_size=len(tokenizer) + 3,
        hidden_size=16,
        intermediate_size=12,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=131072,
        eos_token_id=tokenizer.eos_token_id,
        **own[name],
    )
    model = AutoModelForCausalLM.from_config(config)
    for weight, values in model.named_parameters():
        torch.nn.init.normal_(values, float(weight.endswith("norm.weight")), 0.4)
    model.to(torch.float16 if name == "llama2" else torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="13KB" if name == "llama3" else "1GB")
    tokenizer.save_pretrained(folder)
    file = folder / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text()), separators=(",", ":")) + "\n")


def result_of(folder: Path) -> dict[str, Any]:
    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompt = torch.tensor([tokenizer.encode(PROMPT)])
    whole = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=NEW_TOKENS)
    ids = [tokenizer.encode(text) for text in TEXTS]
    return {
        "texts": [[text, tokens, tokenizer.decode(tokens)] for text, tokens in zip(TEXTS, ids, strict=True)],
        "prompt": prompt[0].tolist(),
        "greedy": whole[0, prompt.numel() :].tolist(),
        "logits": [round(logit, 5) for logit in model(whole).logits[0, -1, :16].tolist()],
    }


def main() -> None:
    torch.manual_seed(0)
    for name in NAMES:
        folder = FIXTURES / name
        shutil.rmtree(folder, ignore_errors=True)
        write_folder(name, folder)
        (folder / "expected.json").write_text(json.dumps(result_of(folder)) + "\n")


if __name__ == "__main__":
    main()
