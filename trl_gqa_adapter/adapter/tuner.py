"""The tuner that PEFT builds for ADAPTION_PROMPT: one class of our own for every PEFT release."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from peft import AdaptionPromptConfig
from peft.tuners.tuners_utils import BaseTuner
from torch import nn

from trl_gqa_adapter.adapter import backward, compat
from trl_gqa_adapter.adapter.base_weights import compute_dtype
from trl_gqa_adapter.adapter.config import LlamaAdapterConfig, has_extra_modules
from trl_gqa_adapter.adapter.decoder import model_types
from trl_gqa_adapter.adapter.initialisation import new_prompt
from trl_gqa_adapter.adapter.layer import CANNOT_MERGE, adaption_layers, attach_layer, detach_layers
from trl_gqa_adapter.adapter.plan import Plan, make_plan
from trl_gqa_adapter.errors import AdapterError


@BaseTuner.register  # its interface holds across releases, while the methods that a subclass must supply do not
class AdaptionPromptTuner(nn.Module):
    model: Any

    def __init__(self, model: nn.Module, configs: dict[str, Any], adapter_name: str) -> None:
        super().__init__()
        self.model = model
        self.peft_config: dict[str, Any] = {}
        self.active_adapter: str | list[str] = adapter_name
        self._adapters_enabled = True
        self._trainable_before = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
        plan = self.plan_adapter(adapter_name, configs[adapter_name])
        if not adaption_layers(model):
            model.requires_grad_(False)
        self._add(adapter_name, plan)
        compat.wrap_extra_modules(model, plan.config, adapter_name)
        self.set_adapter(adapter_name, inference_mode=plan.config.inference_mode)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "model":  # not set yet while unpickling
                raise
            return getattr(self.model, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)  # looked up on each call: TRL replaces the model's forward later

    @property
    def active_adapters(self) -> list[str]:
        return [self.active_adapter] if isinstance(self.active_adapter, str) else self.active_adapter

    def plan_adapter(self, adapter_name: str, config: Any) -> Plan:
        if any(adapter_name in layer.adapters for layer in adaption_layers(self.model)):
            raise AdapterError(f"The model already has an adapter named {adapter_name!r}.")
        if not adapter_name or "." in adapter_name or hasattr(nn.ModuleDict(), adapter_name):
            raise AdapterError(f"adapter_name cannot be {adapter_name!r}: it must be usable as a module's name.")
        plan = make_plan(self.model, config)
        compat.check_extra_modules_supported(plan.config, in_peft_model=True)
        return plan

    def add_adapter(self, adapter_name: str, config: Any) -> None:
        """Add an adapter that is neither active nor trainable until `set_adapter` picks it."""
        self._add(adapter_name, self.plan_adapter(adapter_name, config))
        self.sync_modules()

    def _add(self, adapter_name: str, plan: Plan) -> None:
        prompts = {index: new_prompt(plan, index).requires_grad_(False) for index in plan.attentions}
        if not adaption_layers(self.model):
            backward.attach(plan.decoder)
        for index, prompt in prompts.items():
            attach_layer(plan.decoder, index).adapters[adapter_name] = prompt
        self.peft_config[adapter_name] = plan.config

    def set_adapter(self, adapter_name: str | list[str], inference_mode: bool = False) -> None:
        names = [adapter_name] if isinstance(adapter_name, str) else list(adapter_name)
        self._require_adapters(names)
        self.active_adapter = adapter_name
        self.sync_modules()
        self.set_requires_grad(list(self.peft_config), False)
        self.set_requires_grad(names, not inference_mode)

    def sync_modules(self) -> None:
        """Tell each layer and each saved module what is active, and leave what trains as it is."""
        with keeping_requires_grad(self.model):
            for layer in adaption_layers(self.model):
                layer.set_adapter(self.active_adapters)
                layer.enable_adapters(self._adapters_enabled)
            for _, wrapper in compat.extra_module_wrappers(self.model):
                compat.point_wrapper_at(wrapper, self.active_adapters, self._adapters_enabled)

    def set_requires_grad(self, adapter_names: str | list[str], requires_grad: bool = True) -> None:
        names = [adapter_names] if isinstance(adapter_names, str) else list(adapter_names)
        self._require_adapters(names)
        wrappers = [wrapper for _, wrapper in compat.extra_module_wrappers(self.model)]
        for holder in (*adaption_layers(self.model), *wrappers):
            for by_adapter in holder.modules():
                if isinstance(by_adapter, (nn.ModuleDict, nn.ParameterDict)):
                    for name in filter(by_adapter.__contains__, names):
                        by_adapter[name].requires_grad_(requires_grad)

    def enable_adapter_layers(self) -> None:
        self._adapters_enabled = True
        self.sync_modules()

    def disable_adapter_layers(self) -> None:
        self._adapters_enabled = False
        self.sync_modules()

    def delete_adapter(self, adapter_name: str) -> None:
        self._require_adapters([adapter_name])
        if adapter_name in self.active_adapters:
            still_active = [name for name in self.active_adapters if name != adapter_name]
            names = still_active or [name for name in self.peft_config if name != adapter_name][:1]
            self.set_adapter(names, inference_mode=all(self.peft_config[name].inference_mode for name in names))
        del self.peft_config[adapter_name]
        for layer in adaption_layers(self.model):
            if adapter_name in layer.adapters:
                del layer.adapters[adapter_name]
        with keeping_requires_grad(self.model):
            for _, wrapper in compat.extra_module_wrappers(self.model):
                compat.delete_from_wrapper(wrapper, adapter_name, self.active_adapters)
        self.sync_modules()

    def unload(self) -> Any:
        """Give back the base model as it was before the first adapter was added."""
        for path, wrapper in compat.extra_module_wrappers(self.model):
            parent, _, name = path.rpartition(".")
            tokens = wrapper._modules.get("token_adapter")
            original = wrapper.original_module if tokens is None else tokens.get_base_layer()
            setattr(self.model.get_submodule(parent), name, original)
        detach_layers(self.model)
        backward.restore_checkpoint_functions(self.model)
        trainable = set(self._trainable_before)
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(name in trainable)
        return self.model

    def merge_and_unload(self, *args: Any, **kwargs: Any) -> Any:
        raise AdapterError(CANNOT_MERGE)

    merge_adapter = unmerge_adapter = merge_and_unload

    def _require_adapters(self, names: list[str]) -> None:
        if unknown := [name for name in names if name not in self.peft_config]:
            raise AdapterError(f"No adapter is named {unknown[0]!r}. The model has {list(self.peft_config)}.")

    # PeftModel calls the three methods below.

    def _cast_adapter_dtype(self, adapter_name: str, autocast_adapter_dtype: bool = True) -> None:
        if not autocast_adapter_dtype:
            for layer in adaption_layers(self.model):
                if adapter_name in layer.adapters:
                    prompt: Any = layer.adapters[adapter_name]
                    prompt.lower_precision(compute_dtype(self.model))

    def _temporarily_active(self, adapter_name: str) -> AbstractContextManager[None]:
        return nullcontext()  # inactive adapters stay in the model, so there is nothing to swap in

    @contextmanager
    def _enable_peft_forward_hooks(self, *args: Any, **kwargs: Any) -> Iterator[None]:
        if kwargs.get("adapter_names") is not None:  # PeftModel would drop the argument
            raise AdapterError("Adaption prompts do not take adapter_names. Call set_adapter() for each batch.")
        yield


@contextmanager
def keeping_requires_grad(model: nn.Module) -> Iterator[None]:
    before = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    yield
    for parameter, requires_grad in before:
        if parameter.requires_grad != requires_grad:
            parameter.requires_grad_(requires_grad)


def stays_stock(model: Any) -> bool:
    return model_types(model)[0] == "gpt2"


def check_fits_stock(config: Any) -> None:
    if isinstance(config, LlamaAdapterConfig) or has_extra_modules(config):
        raise AdapterError("gpt2 runs on stock PEFT, which has neither LlamaAdapterConfig nor modules_to_save.")


def build_tuner(stock_tuner: Any, _: None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> nn.Module:
    model, configs, adapter_name = compat.named_arguments(stock_tuner, args, kwargs).values()
    if stays_stock(model):
        check_fits_stock(configs[adapter_name])
        tuner: nn.Module = stock_tuner(*args, **kwargs)
        return tuner
    if adaption_layers(model):
        raise AdapterError("This model already has an adaption prompt. Use add_adapter(), or unload() it first.")
    return AdaptionPromptTuner(model, configs, adapter_name)


def inject_adapter_in_model(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    named = compat.named_arguments(original, args, kwargs)
    if not isinstance(named.get("peft_config"), AdaptionPromptConfig) or stays_stock(named.get("model")):
        return original(*args, **kwargs)
    return inject(named["model"], named["peft_config"], named.get("adapter_name", "default"))


def inject(model: Any, config: Any, adapter_name: str) -> Any:
    """Add an adapter in place and make it the active one, with no PeftModel around the model."""
    compat.check_extra_modules_supported(config, in_peft_model=False)
    tuner = AdaptionPromptTuner(model, {adapter_name: config}, adapter_name)
    for layer in adaption_layers(model):  # this freezes the earlier adapters, which the new tuner does not know
        layer.set_adapter(adapter_name, config.inference_mode)
    model.peft_config = {**getattr(model, "peft_config", {}), **tuner.peft_config}
    return model
