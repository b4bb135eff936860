"""Writes the made-up trees that configs/sentiment.yaml and configs/listops.yaml learn from. It needs only Python.

The reviews come from a small grammar, whose rules give each phrase its label, from 0 (very bad) to 4 (very good).
The expressions are those of ListOps (Nangia and Bowman, 2018), kept shallow.
"""

import random
import statistics
from collections.abc import Callable
from pathlib import Path

Phrase = tuple[int, str]  # a feeling from -2 to 2, and its brackets

NOUNS = ["film", "plot", "cast", "script", "score", "ending", "pace", "dialogue"]
ADJECTIVES = {
    -2: ["awful", "dreadful", "unbearable"],
    -1: ["dull", "weak", "slow", "clumsy"],
    0: ["long", "French", "recent"],
    1: ["good", "funny", "warm", "clever"],
    2: ["superb", "dazzling", "masterly"],
}
MODIFIERS: dict[str, Callable[[int], int]] = {
    "very": lambda feeling: 2 * feeling,
    "fairly": lambda feeling: max(-1, min(1, feeling)),
    "not": lambda feeling: -max(-1, min(1, feeling)),
}
CONJUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "and": lambda first, second: first + second,
    "but": lambda _, second: second,
}
OPERATORS: dict[str, Callable[[list[int]], int]] = {
    "MIN": min,
    "MAX": max,
    "MED": lambda values: int(statistics.median(values)),
    "SM": lambda values: sum(values) % 10,
}


def phrase(feeling: int, *parts: str) -> Phrase:
    feeling = max(-2, min(2, feeling))
    return feeling, f"({feeling + 2} {' '.join(parts)})"


def word(text: str) -> str:
    return phrase(0, text)[1]


def quality(rng: random.Random) -> Phrase:
    if rng.random() < 0.6:
        feeling = rng.choice(list(ADJECTIVES))
        return phrase(feeling, rng.choice(ADJECTIVES[feeling]))
    modifier = rng.choice(list(MODIFIERS))
    feeling, text = quality(rng)
    return phrase(MODIFIERS[modifier](feeling), word(modifier), text)


def review(rng: random.Random, clauses: int) -> Phrase:
    feeling, text = quality(rng)
    subject = phrase(0, word("the"), word(rng.choice(NOUNS)))[1]
    first = phrase(feeling, subject, phrase(feeling, word("is"), text)[1])
    if clauses == 1:
        return first
    conjunction = rng.choice(list(CONJUNCTIONS))
    second = review(rng, clauses - 1)
    start = phrase(first[0], first[1], word(conjunction))[1]
    return phrase(CONJUNCTIONS[conjunction](first[0], second[0]), start, second[1])


def expression(rng: random.Random, levels: int) -> tuple[int, str]:
    name = rng.choice(list(OPERATORS))
    digits = [rng.randrange(10) for _ in range(rng.randint(2, 4))]
    parts = [expression(rng, levels - 1) if levels > 1 and rng.random() < 0.2 else (one, str(one)) for one in digits]
    return OPERATORS[name]([value for value, _ in parts]), f"( {name} {' '.join(text for _, text in parts)} )"


def main() -> None:
    rng = random.Random(0)
    folder = Path(__file__).parent
    (folder / "reviews.txt").write_text("".join(review(rng, rng.randint(1, 2))[1] + "\n" for _ in range(800)))
    rows = (expression(rng, 3) for _ in range(4000))
    (folder / "listops.tsv").write_text("label\ttree\n" + "".join(f"{value}\t{text}\n" for value, text in rows))


if __name__ == "__main__":
    main()
