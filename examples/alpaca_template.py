"""Prompts for rows of `instruction`, `input` and `output`, in the format of Stanford Alpaca (Taori et al., 2023)."""

import json
import re
from pathlib import Path

from data_loading import DataError

_WITH_INPUT = "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n"
_WITHOUT_INPUT = "### Instruction:\n{instruction}\n\n### Response:\n"
_TASK = "Below is an instruction that describes a task"
_REQUEST = ". Write a response that appropriately completes the request.\n\n"
TEMPLATES = {
    "alpaca": {
        "prompt_input": f"{_TASK}, paired with an input that provides further context{_REQUEST}{_WITH_INPUT}",
        "prompt_no_input": f"{_TASK}{_REQUEST}{_WITHOUT_INPUT}",
    },
    "alpaca_short": {"prompt_input": _WITH_INPUT, "prompt_no_input": _WITHOUT_INPUT},
}


def load_template(name: str) -> dict[str, str]:
    """A built-in template, a JSON file, or templates/NAME.json."""
    if name in TEMPLATES:
        return TEMPLATES[name]
    path = Path(name) if name.endswith(".json") else Path("templates", f"{name}.json")
    try:
        template = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise DataError(f"template {name!r} is not one of {list(TEMPLATES)} or a readable file: {error}") from error
    for key, fields in (("prompt_input", ("{instruction}", "{input}")), ("prompt_no_input", ("{instruction}",))):
        text = template.get(key) if isinstance(template, dict) else None
        if not isinstance(text, str) or not all(field in text for field in fields):
            raise DataError(f"{path}: {key} must be text that holds {' and '.join(fields)}.")
    return template


def fill_template(template: dict[str, str], row: dict[str, str]) -> str:
    text = template["prompt_input" if row["input"].strip() else "prompt_no_input"]
    return re.sub(r"\{(instruction|input)\}", lambda field: row[field[1]], text)
