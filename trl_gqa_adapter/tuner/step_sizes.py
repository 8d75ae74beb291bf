"""Changes the step sizes of an adapter that exists already."""

from collections.abc import Mapping

from trl_gqa_adapter.tuner.config import OwnConfig
from trl_gqa_adapter.tuner.record import Adapter


def take_step_sizes(adapter: Adapter, own: OwnConfig, fields: Mapping[str, object]) -> None:
    """Give the adapter and its `own` config the step sizes among these fields, and keep every true value."""
    plans = adapter.plan.parts
    before = [own.step_sizes(plan.decoder, plan.index) for plan in plans]
    vars(own).update({name: fields[name] for name in own.step_fields if name in fields})
    for plan, part, old in zip(plans, adapter.parts, before, strict=True):
        new = own.step_sizes(plan.decoder, plan.index)
        for name in part.tensor_names:
            if new[name] != old[name]:
                part.multiply_step_size(name, new[name] / old[name])
