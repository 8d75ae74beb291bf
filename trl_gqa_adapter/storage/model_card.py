"""Adds a quick start that loads the adapter to the model card that PEFT or a Trainer has written."""

import os
import re
from pathlib import Path

import peft
from huggingface_hub import ModelCard
from torch import nn
from transformers import PreTrainedModel

from trl_gqa_adapter.compat import uncompiled
from trl_gqa_adapter.models.base_weights import vocabulary_size
from trl_gqa_adapter.models.history import base_location, tokenizer_of
from trl_gqa_adapter.stacking.lower_adapters import adapters_below
from trl_gqa_adapter.stacking.stages import active_configs
from trl_gqa_adapter.storage.base_record import model_class_name, stored_config, was_resized
from trl_gqa_adapter.tuner.config import LlamaAdapterV2Config, is_prompt_config
from trl_gqa_adapter.tuner.record import record_of

TAGS = ["llama-adapter", "trl_gqa_adapter"]
HEADING = "## Quick start"
SECTION = re.compile(rf"^{HEADING}\n.*?(?=^## |\Z)", re.DOTALL | re.MULTILINE)
FIRST_HEADING = re.compile(r"^(?=## )|\Z", re.MULTILINE)


def amend_card(model: nn.Module, folder: str, repository: str | None) -> None:
    model, file = uncompiled(model), Path(folder, "README.md")
    if record_of(model) is None or not active_configs(model) or not file.is_file():
        return
    card = ModelCard.load(file)
    card.data.tags = sorted({*(card.data.get("tags") or ()), *TAGS})
    present = SECTION.search(card.text)
    if present is None or "from transformers import pipeline" in present[0]:  # any other is ours, or the user's own
        section = _quick_start(model, repository or os.fspath(folder))
        card.text = (FIRST_HEADING if present is None else SECTION).sub(lambda _: section, card.text, count=1)
    card.save(file)


def _quick_start(model: peft.PeftModel, place: str) -> str:
    is_wrapped = isinstance(model, peft.PeftModel)
    name, config = next(iter(active_configs(model).items()))
    base = model.get_base_model() if is_wrapped else model
    method = "LLaMA-Adapter V2" if isinstance(config, LlamaAdapterV2Config) else "LLaMA-Adapter"
    method = method if is_prompt_config(config) else "an adapter over LLaMA-Adapter"
    lower = adapters_below(model, config) if is_wrapped else []
    labels = f", num_labels={base.config.num_labels}" if config.task_type in ("SEQ_CLS", "TOKEN_CLS") else ""
    subfolder = f", subfolder={name!r}" if is_wrapped and name != "default" else ""
    tokenizer = tokenizer_of(model, config)  # which is saved beside the adapter
    class_name = model_class_name(base) or "AutoModelForCausalLM"
    lines = [
        "import trl_gqa_adapter.auto",
        "from peft import PeftModel",
        f"from transformers import AutoTokenizer, {class_name}",
        "",
        f"tokenizer = AutoTokenizer.from_pretrained({base.name_or_path if tokenizer is None else place!r})",
        f"model = {class_name}.from_pretrained({base.name_or_path!r}{labels})",
    ]
    if was_resized(base, stored_config(base_location(base))):
        lines.append(f"model.resize_token_embeddings({vocabulary_size(base.config)})")
    lines += [f"model = PeftModel.from_pretrained(model, {each.source or str(each)!r})" for each in lower]
    lines += [f"model = PeftModel.from_pretrained(model, {place!r}{subfolder})", "", *_first_call(base, tokenizer)]
    code = "\n".join(lines)
    about = f"This is {method}, trained with the `trl_gqa_adapter` package. Install that package to load it:"
    return f"{HEADING}\n\n{about}\n\n```python\n{code}\n```\n\n"


def _first_call(base: PreTrainedModel, tokenizer: object) -> list[str]:
    text = '"Why is the sky blue?"'
    lines = [f'ids = tokenizer({text}, return_tensors="pt").input_ids']
    if not base.can_generate():
        return [*lines, "print(model(input_ids=ids)[0])"]
    if getattr(tokenizer, "chat_template", None):
        lines = [
            f'messages = [{{"role": "user", "content": {text}}}]',
            "text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)",
            'ids = tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids',
        ]
    return [*lines, "print(tokenizer.decode(model.generate(input_ids=ids, max_new_tokens=64)[0]))"]
