"""The one way in which a saved adapter of ours gets into a model: read, plan, check, build, fill."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass

import peft
from torch import Tensor, nn

from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.models.history import note_load
from trl_gqa_adapter.models.locations import Location
from trl_gqa_adapter.stacking.lower_adapters import check_adapters_below
from trl_gqa_adapter.storage.checks import check_tensors
from trl_gqa_adapter.storage.config_file import CONFIG_FILE, OUR_KEY, PROMPT_TYPE, involves_prompts, recorded_below
from trl_gqa_adapter.storage.state_dicts import load_tensors
from trl_gqa_adapter.storage.tensor_file import read_tensors
from trl_gqa_adapter.tuner.config import PeftConfig, is_prompt_config
from trl_gqa_adapter.tuner.peft_tuner import inner_model
from trl_gqa_adapter.tuner.plan import Plan, make_plan
from trl_gqa_adapter.tuner.record import Adapter, record_of

# Adds the planned adapter to the model, and puts the step that takes it out again on the stack.
Build = Callable[[Plan, ExitStack], object]


@dataclass
class Saved:
    """An adapter to load. What is not given is read from its location."""

    location: Location | None = None
    config: PeftConfig | None = None
    tensors: Mapping[str, Tensor] | None = None


def load_adapter(
    model: nn.Module, name: str, saved: Saved, build: Build | None = None, skips_other_sizes: bool = False
) -> None:
    """Without `build`, it fills the model's adapter of this name. A refusal leaves the model as it was."""
    # Read.
    config = saved.config or (read_own_config(saved.location) if saved.location else None)
    tensors = saved.tensors or (read_tensors(saved.location) if saved.location else {})

    # Plan.
    if build is None:
        plan = _adapter_of(model, name).plan
    else:
        assert is_prompt_config(config)
        plan = make_plan(inner_model(model), config, is_for_a_file=True)

    # Check.
    check_stack(model, config)
    checked = check_tensors(model, plan, tensors, skips_other_sizes)

    with ExitStack() as if_it_fails:
        # Build.
        if build is not None:
            build(plan, if_it_fails)

        # Fill.
        load_tensors(model, _adapter_of(model, name), checked)
        if_it_fails.pop_all()
    if saved.location is not None:
        note_load(model, plan.config, saved.location)


def read_own_config(source: Location) -> PeftConfig | None:
    """The config of one of our adapters, or of one that is stacked on ours. None for any other, or for none at all."""
    try:  # the cache first, so that a LoRA's load makes no further request
        file = source.file(CONFIG_FILE, download=False) or source.file(CONFIG_FILE)
    except (OSError, ValueError):  # the library is about to look for the same file, and says this in its own words
        return None
    if file is None or not any(word.encode() in file.read_bytes() for word in (PROMPT_TYPE, OUR_KEY)):
        return None
    config: PeftConfig = peft.PeftConfig.from_pretrained(source.path, **source.options)
    return config if involves_prompts(config) else None


def check_stack(model: nn.Module, config: PeftConfig | None) -> None:
    """Raises unless the model runs every adapter that this one was trained over."""
    if config is not None:
        check_adapters_below(model, config, recorded_below(config))


def _adapter_of(model: nn.Module, name: str) -> Adapter:
    if (record := record_of(model)) is None:
        raise AdapterError(f"The model has no adapter named {name!r}.")
    return record.adapter(name)
