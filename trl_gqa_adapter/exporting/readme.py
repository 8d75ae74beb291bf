"""The README of an export, which says what loads it."""

from pathlib import Path

from transformers import PreTrainedModel

from trl_gqa_adapter.models.families import VLLM_TYPES
from trl_gqa_adapter.storage.base_record import model_class_name

PLAIN = "It is a plain `{kind}` model, for any runtime that serves that type. In transformers:"
WITH_PROMPTS = (
    "It is a `{kind}` model with LLaMA-Adapter's adaption prompts: learned keys and values in some attention layers. "
    "Loading it needs the `trl_gqa_adapter` package, and transformers 4.57 or later:"
)


def write_readme(model: PreTrainedModel, has_prompts: bool, folder: Path) -> None:
    kind, name = model.config.model_type, model_class_name(model) or "AutoModel"
    code = [f"from transformers import {name}", "", f'model = {name}.from_pretrained("path/to/this/folder")']
    sections = [
        "---\nlibrary_name: transformers\ntags:\n- trl_gqa_adapter\n---",
        "# A fine-tuned model",
        "`trl_gqa_adapter` exported this folder from a base model and an adapter. Neither is needed to load it.",
        (WITH_PROMPTS if has_prompts else PLAIN).format(kind=kind),
        "\n".join(["```python", *(["import trl_gqa_adapter.auto"] if has_prompts else []), *code, "```"]),
    ]
    if has_prompts and kind in VLLM_TYPES and model.can_generate():
        sections.append("With the package installed beside vLLM, `vllm serve path/to/this/folder` serves it too.")
    (folder / "README.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")
