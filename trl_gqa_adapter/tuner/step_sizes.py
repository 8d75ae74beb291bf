"""Changes the step sizes of an adapter that exists already."""

from trl_gqa_adapter.tuner.prompt import GATE, PROMPT
from trl_gqa_adapter.tuner.record import Adapter
from trl_gqa_adapter.tuner.scale import DOWN, SCALE, UP

FIELDS = {PROMPT: "prompt_scale", GATE: "gate_scale", SCALE: "scale_step", DOWN: "down_step", UP: "up_step"}


def take_step_sizes(adapter: Adapter, config: object) -> None:
    own = adapter.plan.config
    for tensor_name, field in FIELDS.items():
        if hasattr(own, field) and hasattr(config, field) and getattr(own, field) != getattr(config, field):
            for part in adapter.parts:
                if tensor_name in part.tensor_names:
                    part.rescale(tensor_name, getattr(config, field) / getattr(own, field))
            setattr(own, field, getattr(config, field))
