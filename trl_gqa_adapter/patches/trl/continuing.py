"""Makes the adapter that TRL's `gqa_adapter` key asks for: a new one, or the one in `model_name_or_path`."""

import copy
from contextlib import ExitStack
from dataclasses import dataclass

from peft import PeftModel
from torch import Tensor
from transformers import PreTrainedModel

from trl_gqa_adapter.models.decoder import find_supported_decoder
from trl_gqa_adapter.models.locations import Location
from trl_gqa_adapter.models.shards import gathered
from trl_gqa_adapter.patches.call import Call
from trl_gqa_adapter.storage.keys import plain_key
from trl_gqa_adapter.storage.loading import Saved, load_adapter
from trl_gqa_adapter.storage.state_dicts import resize_embeddings, saved_vocabulary_size
from trl_gqa_adapter.storage.tensor_file import read_tensors
from trl_gqa_adapter.tuner.config import AdaptionPromptConfig, LlamaAdapterConfig, head_names, is_prompt_config
from trl_gqa_adapter.tuner.extra_modules import modules_named
from trl_gqa_adapter.tuner.in_place import delete_in_place
from trl_gqa_adapter.tuner.plan import Plan
from trl_gqa_adapter.tuner.record import record_of

TASKS = {"ForSequenceClassification": "SEQ_CLS", "ForTokenClassification": "TOKEN_CLS"}
REQUEST = "_gqa_request"  # an attribute of the config, since a script may copy that


@dataclass
class Request:
    continues: Location | None = None


class AdapterPath(str):
    """A `model_name_or_path` that names an adapter. The same text from anywhere else is treated as it always is."""

    base: str


def get_config_dict(call: Call, cls: type | None, pretrained_model_name_or_path: object) -> object:
    """TRL reads config.json from `model_name_or_path`, and an adapter's folder has none."""
    if not isinstance(pretrained_model_name_or_path, AdapterPath):
        return call()
    of_the_adapter = dict.fromkeys(call.kwargs.keys() & {"revision", "_commit_hash"})
    return call(pretrained_model_name_or_path=pretrained_model_name_or_path.base, **of_the_adapter)


def prepare_base(model: PreTrainedModel, path: AdapterPath, location: Location, config: object) -> None:
    """Before `from_pretrained` loads the adapter onto it."""
    if location.file("tokenizer_config.json") is not None:
        model.config._name_or_path = path  # TRL loads the tokenizer from here, with its chat template and added tokens
    if is_prompt_config(config):
        resize_embeddings(model, saved_vocabulary_size(model, read_tensors(location)))


def get_peft_model(call: Call, model: PreTrainedModel, peft_config: object, adapter_name: str = "default") -> PeftModel:
    request: Request | None = getattr(peft_config, REQUEST, None)
    if request is None or not is_prompt_config(peft_config):
        return call()
    config = _fitted(peft_config, model)
    if isinstance(model.config._name_or_path, AdapterPath):
        model.config._name_or_path = model.name_or_path
    if request.continues is None:
        return call(peft_config=config)

    # `from_pretrained` has loaded the adapter onto the plain model, and TRL needs it in a PeftModel.
    if (record := record_of(model)) is not None and record.is_in_place:
        for name in list(record.adapters):
            delete_in_place(model, record, name)
    saved = {plain_key(key): tensor for key, tensor in read_tensors(request.continues).items()}
    built = []

    def build(plan: Plan, if_it_fails: ExitStack) -> None:
        built.append(call(peft_config=plan.as_argument()))
        if_it_fails.callback(built[0].unload)
        built[0].base_model.own_record().adapter(adapter_name).is_continued = True

    load_adapter(model, adapter_name, Saved(request.continues, config, _heads(model, config) | saved), build)
    return built[0]


def _fitted(requested: AdaptionPromptConfig, model: PreTrainedModel) -> AdaptionPromptConfig:
    config = copy.copy(requested)
    del vars(config)[REQUEST]
    config.task_type = next((task for end, task in TASKS.items() if type(model).__name__.endswith(end)), "CAUSAL_LM")
    if type(config) is AdaptionPromptConfig:  # which has no default sizes
        defaults = LlamaAdapterConfig()
        defaults.plan_parts(find_supported_decoder(model))
        config.adapter_len = defaults.adapter_len if config.adapter_len is None else config.adapter_len
        config.adapter_layers = defaults.adapter_layers if config.adapter_layers is None else config.adapter_layers
    return config


def _heads(model: PreTrainedModel, config: AdaptionPromptConfig) -> dict[str, Tensor]:
    """A reward model's head starts as it is, if the adapter comes from SFT and has none."""
    found = {}
    for path, head in (pair for name in head_names(config) for pair in modules_named(model, name)):
        with gathered(head):
            found.update({f"{path}.{name}": tensor.clone() for name, tensor in head.state_dict().items()})
    return found
