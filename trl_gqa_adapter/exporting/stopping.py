"""Writes an export's generation config, so that answers stop where training ended them."""

import json
import warnings
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

ANSWER = "The whole answer."


def write_generation_config(fields: dict[str, Any], tokenizer: object, folder: Path) -> None:
    """As JSON: transformers refuses to save some that it loads, such as a temperature without sampling."""
    given = fields.get("eos_token_id")
    stops = given if isinstance(given, list) else [] if given is None else [given]
    if isinstance(tokenizer, PreTrainedTokenizerBase) and (ends := _with_trained_ends(stops, tokenizer)) != stops:
        fields = {**fields, "eos_token_id": ends}
    (folder / "generation_config.json").write_text(json.dumps(fields, indent=2, sort_keys=True), encoding="utf-8")


def _with_trained_ends(stops: list[int], tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Training ends a text with the tokenizer's end token, and a chat's turn with whatever its template does."""
    if tokenizer.eos_token_id not in (None, *stops):
        stops = [tokenizer.eos_token_id, *stops]
    closing = _closing_tokens(tokenizer)
    return stops if set(closing) & set(stops) else [*stops, *closing[:1]]


def _closing_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The special tokens that the chat template puts after an answer."""
    if not getattr(tokenizer, "chat_template", None):
        return []
    chat = [{"role": "user", "content": "A question?"}, {"role": "assistant", "content": ANSWER}]
    try:
        text = tokenizer.apply_chat_template(chat, tokenize=False)
    except Exception as error:  # a template can raise anything
        warnings.warn(
            f"The chat template fails on a plain chat, so its end of turn is unknown: {error!r}", stacklevel=2
        )
        return []
    ids = tokenizer(text.rpartition(ANSWER)[2] if ANSWER in text else "", add_special_tokens=False)["input_ids"]
    special = {index for token, index in tokenizer.get_added_vocab().items() if token.strip()}
    special.discard(tokenizer.unk_token_id)
    return [index for index in ids if index in special or index == tokenizer.eos_token_id]
