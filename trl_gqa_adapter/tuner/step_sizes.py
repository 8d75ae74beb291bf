"""Changes the step sizes of an adapter that exists already."""

from collections.abc import Mapping
from typing import Any

from trl_gqa_adapter.tuner.config import OwnConfig
from trl_gqa_adapter.tuner.record import Adapter


def take_step_sizes(adapter: Adapter, fields: Mapping[str, Any]) -> None:
    """Take those that are among these fields of a config, and keep every true value."""
    own, plans = adapter.plan.config, adapter.plan.parts
    if not isinstance(own, OwnConfig):
        return
    before = [own.step_sizes(plan.decoder, plan.index) for plan in plans]
    vars(own).update({name: fields[name] for name in own.step_fields if name in fields})
    for plan, part, old in zip(plans, adapter.parts, before, strict=True):
        new = own.step_sizes(plan.decoder, plan.index)
        for name in part.tensor_names:
            if new[name] != old[name]:
                part.rescale(name, new[name] / old[name])
