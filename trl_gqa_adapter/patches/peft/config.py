"""Wrappers of the methods that write and read adapter_config.json."""

import json
import os
import tempfile
from pathlib import Path

from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.patches.call import Call
from trl_gqa_adapter.storage import config_file
from trl_gqa_adapter.storage.config_file import CONFIG_FILE
from trl_gqa_adapter.tuner.config import PeftConfig


def save_pretrained(call: Call, config: PeftConfig, save_directory: str) -> object:
    if not config_file.involves_prompts(config):
        return call()
    with tempfile.TemporaryDirectory() as scratch:  # so that the folder never holds a file that stock PEFT misreads
        call(save_directory=scratch)
        fields = json.loads(Path(scratch, CONFIG_FILE).read_text(encoding="utf-8"))
    text = json.dumps(config_file.to_saved(fields, config), indent=2, sort_keys=True)
    (folder := Path(save_directory)).mkdir(parents=True, exist_ok=True)
    (folder / CONFIG_FILE).write_text(text, encoding="utf-8")
    config_file.write_stacked_note(folder, config)
    return None


def from_json_file(call: Call, cls: type | None, path_json_file: str) -> object:
    try:
        fields = call()
    except json.JSONDecodeError as error:
        if '"adapter_l' not in error.doc:  # the start of an adaption prompt's first key
            raise
        folder = os.path.dirname(path_json_file)
        raise AdapterError(f"The {CONFIG_FILE} in {folder} is truncated or corrupt: {error}") from error
    return config_file.from_saved(fields) if isinstance(fields, dict) else fields


def from_pretrained(call: Call) -> PeftConfig:
    return config_file.with_block_applied(call())
