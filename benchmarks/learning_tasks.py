"""The rows that `benchmarks.learning` trains and scores on."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

from examples.data_loading import DataError, load_columns

Example = tuple[list[int], list[int]]  # the prompt's tokens and the answer's
LONGEST_ROW = 176  # leaves GSM8K enough rows for 400 steps without a repeat
UNRELATED_TOPICS = ("assignment", "class", "execmodel", "function", "import", "naming", "objects", "try")


@dataclass(frozen=True)
class Task:
    columns: tuple[str, str]
    prompt: Callable[[str], str]
    answer: Callable[[str], str]
    batch_size: int  # each comes to about 250 tokens
    validation_rows: int
    test_rows: int
    has_one_right_answer: bool = False


def _question(text: str) -> str:
    return "Question: " + text + "\nAnswer:"


def _spaced(text: str) -> str:
    return " " + text


TASKS = {
    "gsm8k": Task(("question", "answer"), _question, _spaced, 2, 64, 128),
    "wordnet": Task(("question", "answer"), _question, _spaced, 8, 200, 400),
    "banking77": Task(
        ("text", "category"),
        lambda text: text + "\nIntent:",
        lambda intent: _spaced(intent.replace("_", " ")),
        12,
        400,
        600,
        has_one_right_answer=True,
    ),
    # No default was chosen on these two. Keep it so: they show how the defaults carry over.
    "docstrings": Task(("question", "answer"), _question, _spaced, 3, 128, 256),
    "cmudict": Task(("question", "answer"), _question, _spaced, 10, 200, 400, has_one_right_answer=True),
}


def load_splits(task: Task, data: str, data_config: str | None, tokenizer: Any) -> dict[str, list[Example]]:
    rows = load_columns(data, list(task.columns), config=data_config)
    prompts = tokenizer([task.prompt(text) for text in rows[task.columns[0]]]).input_ids
    answers = tokenizer([task.answer(text) for text in rows[task.columns[1]]], add_special_tokens=False).input_ids
    examples = [(prompt, [*answer, tokenizer.eos_token_id]) for prompt, answer in zip(prompts, answers, strict=True)]
    examples = [(prompt, answer) for prompt, answer in examples if len(prompt) + len(answer) <= LONGEST_ROW]
    random.Random(0).shuffle(examples)
    held_out = task.test_rows + task.validation_rows
    if len(examples) < held_out + task.batch_size:
        raise DataError(f"{data}: {len(examples)} rows are short enough, and {held_out} are to be held out.")
    return {
        "test": examples[: task.test_rows],
        "validation": examples[task.test_rows : held_out],
        "train": examples[held_out:],
    }


def unrelated_text(tokenizer: Any) -> list[Example]:
    """The openings of some pages of Python's language reference, which every Python ships."""
    pages = tokenizer([" ".join(topics[name].split()) for name in UNRELATED_TOPICS]).input_ids
    return [(page[:1], page[1:128]) for page in pages]
