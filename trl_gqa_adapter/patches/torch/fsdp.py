"""The wrapper of FSDP1's constructor."""

from torch import nn

from trl_gqa_adapter.compat import named_arguments, parameter_names
from trl_gqa_adapter.parts.layer import AdaptionLayer
from trl_gqa_adapter.parts.part import Part
from trl_gqa_adapter.patches.call import Call


def init(call: Call, unit: nn.Module) -> None:
    """Make each part a unit of its own, with the same settings, before the unit around it flattens its parameters.

    A wrap policy could not: PEFT's looks for a trainable `.weight`, and others look only for the layer's class.
    """
    options = named_arguments(parameter_names(call.original)[1:], call.args[1:], call.kwargs)
    module = options.pop("module", None)
    if isinstance(module, nn.Module) and options.get("auto_wrap_policy") is None:  # a policy calls this for each unit
        ignored = [*(options.get("ignored_modules") or ()), *(options.get("ignored_states") or ())]
        ignored += [p for each in ignored if isinstance(each, nn.Module) for p in each.parameters()]
        for layer in [each for each in module.modules() if isinstance(each, AdaptionLayer)]:
            for name, part in list(layer.adapters.items()):
                if isinstance(part, Part) and set(part.parameters()).isdisjoint(ignored):
                    layer.adapters[name] = type(unit)(part, **options)
    call()
