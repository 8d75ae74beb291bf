"""`export`, for a live model or a saved adapter."""

import os
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
from torch import nn

from trl_gqa_adapter.compat import uncompiled
from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.exporting.adapter_folders import load_stages, stages_of
from trl_gqa_adapter.exporting.folding import prompt_states
from trl_gqa_adapter.exporting.new_folder import new_folder
from trl_gqa_adapter.exporting.text_files import write_text_files
from trl_gqa_adapter.exporting.weight_files import write_weights
from trl_gqa_adapter.models.decoder import find_supported_decoder
from trl_gqa_adapter.models.shards import is_sharded
from trl_gqa_adapter.patch_state import require_patches
from trl_gqa_adapter.storage import exported
from trl_gqa_adapter.tuner.layer import as_names
from trl_gqa_adapter.tuner.record import record_of
from trl_gqa_adapter.tuner.sources import source_of, tokenizer_of

Place = str | os.PathLike[str]


def export(
    model: nn.Module | Place,
    folder: Place,
    *,
    tokenizer: object = None,
    base: Place | None = None,
    below: Place | None = None,
    dtype: torch.dtype | str = "auto",
) -> None:
    """Write the base and its running adapters as one model. `model` itself is left as it is.

    Args:
        model: A model with adapters, or a saved adapter's folder or Hub name.
        folder: One that is empty or does not exist yet.
        tokenizer: By default the Trainer's, or else the one in the adapter's folder, or else the base's.
        base: The base in full precision, if it is not where the adapter says.
        below: The folder of the adapter that this one was stacked on, if it is not where this one says.
        dtype: That of the exported weights. By default the base's.
    """
    require_patches("export a model")
    with new_folder(Path(folder)) as scratch:
        lower, full_base = (None if each is None else os.fspath(each) for each in (below, base))
        if not isinstance(model, nn.Module):
            stages = stages_of(os.fspath(model), lower)
            _write(load_stages(stages, full_base, dtype), tokenizer, [source for source, _ in stages[::-1]], scratch)
            return
        live: Any = uncompiled(model)
        if is_sharded(live):
            raise AdapterError("A sharded model cannot be exported. Call trainer.save_model(), and export that folder.")
        configs = getattr(live, "peft_config", {})
        sources = [source for name in _active_names(live) if (source := source_of(configs[name]))]
        tokenizer = tokenizer or tokenizer_of(live)
        is_in_full = not getattr(live, "hf_quantizer", None) and not any(p.is_meta for p in live.parameters())
        if not is_in_full or base is not None or dtype != "auto":
            live = _on_a_fresh_base(live, full_base, lower, dtype)
        _write(live, tokenizer, sources, scratch)


def _active_names(model: Any) -> list[str]:
    if isinstance(model, peft.PeftModel):
        return as_names(getattr(model.base_model, "active_adapter", model.active_adapter))
    return as_names(model.active_adapters()) if getattr(model, "_hf_peft_config_loaded", False) else []


def _on_a_fresh_base(model: Any, base: str | None, below: str | None, dtype: object) -> Any:
    names, record = _active_names(model), record_of(model)
    if len(names) != 1 or (record is not None and not record.enabled):
        raise AdapterError(f"To export onto a freshly loaded base, exactly one adapter must be running, not {names}.")
    with tempfile.TemporaryDirectory() as saved:
        is_wrapped = isinstance(model, peft.PeftModel)
        model.save_pretrained(saved, **({"selected_adapters": names} if is_wrapped else {}))
        adapter = os.path.join(saved, names[0]) if is_wrapped and names != ["default"] else saved
        return load_stages(stages_of(adapter, below), base, dtype)


def _write(model: Any, tokenizer: object, sources: list[str], folder: Path) -> None:
    for inner in [each for each in model.modules() if isinstance(each, peft.PeftModel)]:
        if inner.active_peft_config.is_prompt_learning:
            raise AdapterError("Prompt tuning and its kin add tokens to the input, and cannot be exported.")
        model = inner.get_base_model()
    has_prompts = any("adaption" in module._modules for module in model.modules())
    prompts = prompt_states(find_supported_decoder(model)) if has_prompts else {}
    write_weights(model, folder, exported.WEIGHTS_STEM if prompts else "model", with_index=bool(prompts))
    write_text_files(model, tokenizer, sources, folder)
    if prompts:
        exported.write_prompts(folder, prompts)
