"""The adapter that TRL's `gqa_adapter` key asks for: a new one, or the one in `model_name_or_path` to go on from."""

import copy
import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import peft

from trl_gqa_adapter.compat import named_arguments
from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.models.decoder import find_supported_decoder
from trl_gqa_adapter.models.locations import Location
from trl_gqa_adapter.storage.keys import plain_key
from trl_gqa_adapter.storage.tensor_file import read_tensors
from trl_gqa_adapter.tuner.config import AdaptionPromptConfig, LlamaAdapterConfig, is_prompt_config, own_configs
from trl_gqa_adapter.tuner.in_place import delete_in_place
from trl_gqa_adapter.tuner.peft_tuner import tuner_of
from trl_gqa_adapter.tuner.record import record_of

METHODS: dict[str, type[AdaptionPromptConfig]] = {"adaption_prompt": AdaptionPromptConfig, **own_configs()}
SIZE_KEYS = {"gqa_adapter_len": "adapter_len", "gqa_adapter_layers": "adapter_layers"}
TASKS = {"ForSequenceClassification": "SEQ_CLS", "ForTokenClassification": "TOKEN_CLS"}
REQUEST = "_gqa_request"  # on the config, since a script may copy that
REFERENCE = "start_of_run"

bases: dict[str, str] = {}  # for each adapter that was given as model_name_or_path
# What from_pretrained has read of such an adapter, by the model that it went into. A run goes on from there.
already_read: weakref.WeakKeyDictionary[Any, dict["Request", dict[str, Any]]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Request:
    continues: str | None = None
    revision: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "revision", self.revision or "main")  # releases differ in which of the two they pass


def requested_config(options: Any) -> AdaptionPromptConfig:
    if options.gqa_adapter not in list(METHODS):
        raise AdapterError(f"gqa_adapter must be one of {', '.join(METHODS)}, not {options.gqa_adapter!r}.")
    method, source, request = METHODS[options.gqa_adapter], options.model_name_or_path or "", Request()
    sizes = {field: value for key, field in SIZE_KEYS.items() if (value := getattr(options, key)) is not None}
    config = method(task_type="CAUSAL_LM", **sizes)
    if Location(source, {"revision": options.model_revision}).file("adapter_config.json"):
        saved = peft.PeftConfig.from_pretrained(source, revision=options.model_revision)
        bases[source] = saved.base_model_name_or_path
        if is_prompt_config(saved):  # another method's is stacked on
            _check_is_as_asked(saved, method, sizes, source)
            config, request = dataclasses.replace(saved, inference_mode=False), Request(source, options.model_revision)
    vars(config)[REQUEST] = request
    return config


def _check_is_as_asked(saved: AdaptionPromptConfig, method: type, sizes: dict[str, int], source: str) -> None:
    if type(saved) is not method:
        name = next(name for name, each in METHODS.items() if each is type(saved))
        raise AdapterError(f"{source} holds an adapter of another kind. To go on with it, set gqa_adapter: {name}.")
    for key, field in SIZE_KEYS.items():
        if sizes.get(field, getattr(saved, field)) != getattr(saved, field):
            raise AdapterError(f"The adapter in {source} has {key}: {getattr(saved, field)}, which cannot be changed.")


def point_at_tokenizer(model: Any, adapter: str) -> None:
    """TRL loads the tokenizer from the config's place, and the adapter's has its chat template and added tokens."""
    if adapter in bases and Location(adapter).file("tokenizer_config.json"):
        model.config._name_or_path = adapter


def get_peft_model(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    named = named_arguments(["model", "peft_config", "adapter_name", "mixed"], args, kwargs)
    request: Request | None = getattr(named.get("peft_config"), REQUEST, None)
    if request is None:
        return original(*args, **kwargs)
    base, config = named["model"], copy.copy(named["peft_config"])
    del vars(config)[REQUEST]
    config.task_type = next((task for end, task in TASKS.items() if type(base).__name__.endswith(end)), "CAUSAL_LM")
    if type(config) is AdaptionPromptConfig:  # which has no default sizes
        defaults = LlamaAdapterConfig()
        defaults.plan_parts(find_supported_decoder(base))
        for field in SIZE_KEYS.values():
            setattr(config, field, getattr(defaults if getattr(config, field) is None else config, field))
    if base.config._name_or_path in bases:
        base.config._name_or_path = base.name_or_path
    if request.continues is None:
        return original(**{**named, "peft_config": config})
    tensors = already_read.pop(base, {}).get(request) or read_tensors(request.continues, vars(request))
    saved = {plain_key(key): value for key, value in tensors.items()}
    if (record := record_of(base)) is not None and record.manager == "transformers":
        for name in list(record.adapters):
            delete_in_place(base, record, name)
    model = original(**{**named, "peft_config": config})
    _continue_from(saved, model, named.get("adapter_name", "default"))
    return model


def _continue_from(saved: dict[str, Any], model: Any, name: str) -> None:
    """Load the tensors, and keep a frozen copy that runs in place of the bare base as DPO's or GRPO's reference."""
    fresh = peft.get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    new_modules = {plain_key(key): value for key, value in fresh.items() if "adaption_" not in key}  # such as a head
    model.add_adapter(REFERENCE, model.peft_config[name])
    for each in (name, REFERENCE):
        peft.set_peft_model_state_dict(model, {**new_modules, **saved}, adapter_name=each)
    model.set_adapter(name)
    del model.peft_config[REFERENCE]  # so that it is not saved
    tuner = tuner_of(model)
    assert tuner is not None
    tuner.own_record().adapter(REFERENCE).requires_grad_(False)
    tuner.reference = REFERENCE
