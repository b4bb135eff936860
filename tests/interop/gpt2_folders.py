"""The GPT-2 fixture with changes to its files, and what transformers makes of each.

tests/fixtures/transformer/gpt2_folders.json lists the changes. To record transformers' results there again, run:
tools/dev python tests/interop/gpt2_folders.py
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures/transformer"
CASES = FIXTURES / "gpt2_folders.json"
PROMPT = "the tree, they<|endoftext|>there s"
NEW_TOKENS = 10

Case = dict[str, Any]


def write_folder(case: Case, folder: Path) -> None:
    """Each field that a case gives replaces the file's own, and a file that is null is removed."""
    for source in ("gpt2", "gpt2_vocab"):
        shutil.copytree(FIXTURES / source, folder, dirs_exist_ok=True)
    for name, fields in case["files"].items():
        file = folder / name
        if fields is None:
            file.unlink()
        else:
            file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | fields))


def result_of(case: Case, folder: Path) -> Case:
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    ids = torch.tensor([tokenizer.encode(PROMPT)])
    limit = {} if case.get("own_length") else {"max_new_tokens": NEW_TOKENS}
    made = model.generate(ids, attention_mask=torch.ones_like(ids), **limit)[0, ids.numel() :]
    return {
        "ids": ids[0].tolist(),
        "logits": [round(logit, 4) for logit in model(ids).logits[0, -1, :3].tolist()],
        "text": tokenizer.decode(made, skip_special_tokens=True),
    }


def main() -> None:
    cases = json.loads(CASES.read_text())
    for case in cases:
        with tempfile.TemporaryDirectory() as scratch:
            write_folder(case, Path(scratch))
            case |= result_of(case, Path(scratch))
    CASES.write_text("[\n" + ",\n".join(json.dumps(case) for case in cases) + "\n]\n")


if __name__ == "__main__":
    main()
