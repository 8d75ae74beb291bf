"""The folder of an exported model that has prompts. See docs/file-format.md. vLLM reads it, so it needs no peft."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import Tensor

from trl_gqa_adapter.attention.prompt_states import PromptStates
from trl_gqa_adapter.errors import AdapterError

KEY = "trl_gqa_adapter"  # of our block in config.json, and the start of our tensors' keys
FORMAT = 1
# A runtime without this package knows no such type, and finds no weights under their usual name.
DISGUISE = {"model_type": "needs_trl_gqa_adapter", "architectures": ["NeedsTrlGqaAdapter"]}
WEIGHTS_STEM = "folded"
PROMPTS_FILE = "prompts.safetensors"
STATE_NAMES = ("keys", "values", "gate")

Prompts = dict[int, list[PromptStates]]  # by layer


def block_of(config: object) -> dict[str, Any] | None:
    return getattr(config, KEY, None)


def write_prompts(folder: Path, prompts: Prompts) -> None:
    tensors = {
        key: getattr(states, name).to("cpu", copy=True).contiguous()
        for layer, of_layer in prompts.items()
        for number, states in enumerate(of_layer)
        for key, name in zip(keys_of(layer, number), STATE_NAMES, strict=True)
    }
    if diverged := next((key for key, tensor in tensors.items() if not tensor.isfinite().all()), None):
        raise AdapterError(f"{diverged} would hold NaN or inf. The run diverged, or the dtype is too narrow.")
    (folder / PROMPTS_FILE).write_bytes(save(tensors, {"format": "pt"}))


def disguise(folder: Path, prompts: Prompts) -> None:
    """List the prompts in the folder's config, and close it to runtimes that would leave them out."""
    fields = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    lengths = {str(layer): [states.keys.shape[1] for states in of_layer] for layer, of_layer in prompts.items()}
    block = {"format": FORMAT, "prompt_lengths": lengths, **{name: fields[name] for name in DISGUISE}}
    text = json.dumps({**fields, **DISGUISE, KEY: block}, indent=2, sort_keys=True)
    (folder / "config.json").write_text(text, encoding="utf-8")


def is_disguised(fields: Mapping[str, Any]) -> bool:
    return fields.get("model_type") == DISGUISE["model_type"]


def without_disguise(fields: Mapping[str, Any]) -> dict[str, Any]:
    block = fields.get(KEY)
    if isinstance(block, dict) and block.get("format") != FORMAT:
        raise AdapterError(f"This export has format {block.get('format')!r}, and we read 1. Upgrade trl_gqa_adapter.")
    if not isinstance(block, dict) or block.keys() != {"format", "prompt_lengths", *DISGUISE}:
        raise AdapterError(f"The {KEY} block of this export's config.json is lost or corrupt: it is {block!r}.")
    return {**fields, **{name: block[name] for name in DISGUISE}}


def is_prompt_key(key: str) -> bool:
    return key.startswith(f"{KEY}.")


def read_prompts(block: Mapping[str, Any], tensors: Iterable[tuple[str, Tensor]]) -> Prompts:
    """Raises unless the tensors are exactly those that the config lists."""
    rest, prompts = dict(tensors), defaultdict(list)
    for layer, lengths in block["prompt_lengths"].items():
        for number, length in enumerate(lengths):
            keys = keys_of(layer, number)
            if missing := [key for key in keys if key not in rest]:
                raise AdapterError(f"This export's {PROMPTS_FILE} is missing, or lacks {missing[0]}.")
            values = [rest.pop(key) for key in keys]
            if any(each.shape[1:2] != (length,) for each in values[:2]) or not all(x.isfinite().all() for x in values):
                raise AdapterError(
                    f"The prompt of layer {layer} in {PROMPTS_FILE} is of another length, or not finite."
                )
            prompts[int(layer)].append(PromptStates(*values))
    if rest:
        raise AdapterError(f"{PROMPTS_FILE} holds {min(rest)}, which this export's config.json does not list.")
    return dict(prompts)


def keys_of(layer: int | str, number: int) -> list[str]:
    """Those of one prompt's tensors, in the order of STATE_NAMES."""
    return [f"{KEY}.layers.{layer}.{number}.{name}" for name in STATE_NAMES]


def listed_keys(block: Mapping[str, Any]) -> list[str]:
    lengths = block["prompt_lengths"]
    return [key for layer in lengths for number in range(len(lengths[layer])) for key in keys_of(layer, number)]
