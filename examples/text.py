"""Tokenizing, generating and printing, shared by the examples."""

import itertools
import unicodedata
from collections.abc import Iterable
from typing import Any

from data_loading import DataError
from datasets import Dataset


def tokenize_pairs(
    tokenizer: Any,
    prompts: Iterable[str],
    answers: Iterable[str],
    max_length: int,
    train_on_prompt: bool = False,
    end_cut_rows: bool = False,
) -> Dataset:
    """Rows of prompt, answer and end token, cut to `max_length`. Those with no room for the answer are left out."""
    rows, left_out = [], 0
    for prompt, text in zip(prompts, answers, strict=True):
        prompt_ids, ids = tokenizer(prompt).input_ids, tokenizer(prompt + text).input_ids
        # A token that spans the join belongs to the answer.
        start = next((i for i, (a, b) in enumerate(zip(prompt_ids, ids, strict=False)) if a != b), len(prompt_ids))
        if ids[-1] != tokenizer.eos_token_id:
            ids.append(tokenizer.eos_token_id)
        if end_cut_rows and len(ids) > max_length:
            ids[max_length - 1] = tokenizer.eos_token_id
        labels = ids if train_on_prompt else [-100] * start + ids[start:]
        if train_on_prompt or start < max_length:
            rows.append({"input_ids": ids[:max_length], "labels": labels[:max_length]})
        else:
            left_out += 1
    if not rows:
        raise DataError(f"every prompt takes up the whole length of {max_length} tokens.")
    if left_out:
        print(f"Left out {left_out} rows whose prompt takes up the whole length of {max_length} tokens.")
    return Dataset.from_list(rows)


def answer(model: Any, tokenizer: Any, prompt: str, max_new_tokens: int, add_special_tokens: bool = True) -> str:
    options = {"return_tensors": "pt", "return_token_type_ids": False, "add_special_tokens": add_special_tokens}
    inputs = tokenizer(prompt, **options).to(model.device)
    output = model.eval().generate(
        **inputs, max_new_tokens=max_new_tokens, do_sample=False, use_cache=True, pad_token_id=tokenizer.eos_token_id
    )
    return tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)


def side_by_side(left: str, right: str, width: int = 48) -> str:
    lines = itertools.zip_longest(_wrap(left, width), _wrap(right, width), fillvalue="")
    return "\n".join(f"{a}{' ' * (width - _cells(a))} | {b}" for a, b in lines)


def _cells(text: str) -> int:
    """A Japanese or Korean character takes two cells of a terminal, which `textwrap` does not know."""
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def _wrap(text: str, width: int) -> list[str]:
    lines = []
    for paragraph in text.expandtabs().splitlines():
        lines.append("")
        for character in paragraph:
            if _cells(lines[-1] + character) > width:
                lines.append("")
            lines[-1] += character
    return lines
