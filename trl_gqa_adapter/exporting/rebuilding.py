"""Builds the full-precision model that saved adapters were trained as, or says how the base differs from that one."""

from collections.abc import Mapping

import peft
import transformers
from torch import Tensor, nn

from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.exporting.base_loading import load_base
from trl_gqa_adapter.exporting.folding import Folding
from trl_gqa_adapter.exporting.stages import Choices, Stage
from trl_gqa_adapter.models.history import bare_model
from trl_gqa_adapter.models.locations import LOCATING_OPTIONS, Location
from trl_gqa_adapter.models.rope import OTHER_ROPE, has_other_rope
from trl_gqa_adapter.storage.base_record import BaseRecord, stored_config
from trl_gqa_adapter.storage.fingerprint import differing_kinds, digests_of
from trl_gqa_adapter.storage.tensor_file import read_tensors
from trl_gqa_adapter.tuner.config import is_prompt_config

REMEDY = "Save the base that it was trained on and give that as `base`, or give this one as `base` to use it anyway."


def base_location(stages: list[Stage], record: BaseRecord, chosen: str | None) -> Location:
    """The caller's choice, or else the base that the record names, or if that is not here the one in the configs."""
    options = {name: value for name, value in record.options.items() if name in LOCATING_OPTIONS}
    config = next((stage.config for stage in stages[::-1] if stage.config.base_model_name_or_path), stages[-1].config)
    named = config.base_model_name_or_path
    name = chosen or (record.name if Location(record.name, options).cached_config() else named or record.name)
    if not name:
        raise AdapterError("The adapter does not name its base model. Give that as `base`.")
    revision = {"revision": config.revision} if name == named and config.revision else {}
    return Location(name, revision | (options if name == record.name else {}))


def rebuild(stages: list[Stage], record: BaseRecord, location: Location, choices: Choices) -> nn.Module:
    must_match = choices.base is None
    if must_match and record.has_unread_merge:
        raise AdapterError(f"Another adapter was merged into {location} in memory before this one was saved. {REMEDY}")
    tensors = {key: tensor for stage in stages for key, tensor in read_tensors(Location(stage.source)).items()}
    if must_match:
        _check_config(record, location)
    model, lacking = load_base(location, record, stages[-1].config, tensors, choices.dtype)
    for stage in stages:
        model = _with_stage(model, stage)
    _check_filled(model, lacking, location)
    is_same_release = record.transformers_version == transformers.__version__
    if must_match and has_other_rope(model, record.mean_log_frequency):
        raise AdapterError(
            f"{OTHER_ROPE} Undo that change, or delete it from config_changes in the saved adapter_config.json."
        )
    digests = digests_of(bare_model(model)) if must_match and record.weights else None
    if digests and (kinds := differing_kinds(record.weights, digests, is_same_release)):
        cause = "They were changed in memory, as by merging a LoRA, or the files have changed since."
        cause = cause if record.name in ("", location.path) else f"Its base was {record.name}."
        raise AdapterError(
            f"The adapter was trained on other weights than {location} has, in {_listed(kinds)}. {cause} {REMEDY}"
        )
    return model.eval()


def _check_config(record: BaseRecord, location: Location) -> None:
    if not record.stored_config or location.file("config.json") is None:  # loading the base reports that
        return
    then, now = record.stored_config, stored_config(location)
    names = sorted((then.keys() | now.keys()) - record.config_changes.keys()) if now else []
    changed = [
        f"{name} is {now.get(name)} and was {then.get(name)}" for name in names if now.get(name) != then.get(name)
    ]
    if changed:
        raise AdapterError(f"The config of {location} is not the one that trained: {_listed(changed)}. {REMEDY}")


def _with_stage(model: nn.Module, stage: Stage) -> peft.PeftModel:
    if is_prompt_config(stage.config):  # which is checked tensor by tensor as it loads
        return peft.PeftModel.from_pretrained(model, stage.source, torch_device="cpu")
    try:  # in two steps, since `from_pretrained` keeps the report to itself
        stacked = peft.get_peft_model(model, stage.config)
        report = stacked.load_adapter(stage.source, "default", torch_device="cpu")
    except AdapterError:
        raise
    except (KeyError, IndexError, RuntimeError, ValueError) as error:
        raise AdapterError(f"The adapter in {stage.source} does not fit its base: {error!r}") from error
    if missing := [key for key in report.missing_keys if "default" in key.split(".")]:
        raise AdapterError(f"Adapter tensors are missing from {stage.source}: {_listed(missing)}.")
    if report.unexpected_keys:
        raise AdapterError(f"The model has no place for {_listed(report.unexpected_keys)}, from {stage.source}.")
    return stacked


def _check_filled(model: nn.Module, lacking: list[str], location: Location) -> None:
    running: Mapping[str, Tensor] = Folding(bare_model(model)).unfolded() if lacking else {}
    if unfilled := [key for key in lacking if running[key].isnan().any()]:
        raise AdapterError(
            f"Neither {location} nor the adapter holds all of {_listed(unfilled)}. Either the base is incomplete, or "
            "the adapter was saved without a new head or new tokens, which need task_type or modules_to_save."
        )


def _listed(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
