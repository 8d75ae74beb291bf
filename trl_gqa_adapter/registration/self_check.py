"""Checks on a live model that an adaption prompt would compute the formula there. Raises if it would not."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trl_gqa_adapter.attention import dispatch_seam
from trl_gqa_adapter.compat import Args, Kwargs, named_arguments, parameter_names
from trl_gqa_adapter.models.base_weights import compute_dtype
from trl_gqa_adapter.models.decoder import Decoder, in_eval_mode
from trl_gqa_adapter.parts.prompt import GATE, GatedPrompt
from trl_gqa_adapter.tuner.config import AdaptionPromptConfig
from trl_gqa_adapter.tuner.peft_tuner import AdaptionPromptTuner
from trl_gqa_adapter.tuner.plan import make_plan
from trl_gqa_adapter.tuner.record import Holder, Record

TOKENS = 4  # few enough to fit any sliding window


class WrongLayoutError(Exception):
    """The message says what about the model we would get wrong."""


class Recorder(dispatch_seam.LayerCall):
    def __init__(self, attention: nn.Module, inputs: Kwargs) -> None:
        super().__init__([])
        self.attention, self.inputs = attention, inputs

    def attend(
        self, function: Callable[..., Any], attention: nn.Module, query: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        result = function(attention, query, *args, **kwargs)
        self.query, self.keys, self.values, self.options, self.output = query, args[0], args[1], kwargs, result[0]
        return result


def check_model(model: PreTrainedModel, decoder: Decoder) -> None:
    _check_structure(model, decoder)
    tolerance = max(1e-3, 8 * torch.finfo(compute_dtype(model)).eps)
    with torch.no_grad(), torch.random.fork_rng(), in_eval_mode(model):
        torch.manual_seed(0)
        ids = torch.randint(decoder.config.vocab_size // 2, (1, TOKENS)).add(3).to(model.device)
        for call in _record_layer_calls(model, decoder, ids):
            if call.times != 1:
                raise WrongLayoutError(f"a layer's call reaches the attention dispatch {call.times} times, not once")
            _check_plain_softmax(call, tolerance)
            _check_own_keys(call, tolerance)
        _check_whole_model(model, decoder, ids, tolerance)


def _error(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape:
        return torch.inf
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).nan_to_num(torch.inf).item()


def _check_structure(model: PreTrainedModel, decoder: Decoder) -> None:
    if model.config.is_encoder_decoder:
        raise WrongLayoutError("it is an encoder-decoder")
    if not decoder.has_dispatch:
        raise WrongLayoutError("its attention layers do not look their function up in ALL_ATTENTION_FUNCTIONS")


def _record_layer_calls(model: PreTrainedModel, decoder: Decoder, ids: Tensor) -> list[Recorder]:
    calls = []

    def record(attention: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        calls.append(Recorder(attention, named_arguments(parameter_names(attention.forward), args, kwargs)))
        return args, {**kwargs, dispatch_seam.CALL: calls[-1]}

    with ExitStack() as hooks:
        for attention in decoder.attentions.values():
            hooks.enter_context(attention.register_forward_pre_hook(record, with_kwargs=True))
        model(input_ids=ids, use_cache=False)
    if {call.attention for call in calls} != set(decoder.attentions.values()):
        raise WrongLayoutError("some of its attention layers are not called on text")
    return calls


def _check_plain_softmax(call: Recorder, tolerance: float) -> None:
    """The scale, the head grouping and the layout that the prompt's term assumes must explain the layer's output."""
    query = call.query.float()
    keys, values = (x.float().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (call.keys, call.values))
    scores = query @ keys.mT * (call.options.get("scaling") or query.shape[-1] ** -0.5)
    if softcap := dispatch_seam.applied_softcap(call.attention, call.options):
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf)
    if (sinks := call.options.get("s_aux")) is not None:
        scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)], -1)
    expected = (scores.softmax(-1)[..., : keys.shape[2]] @ values).transpose(1, 2)
    if _error(call.output, expected) > tolerance:
        raise WrongLayoutError("its attention is not a causal softmax of query times keys")


def _check_own_keys(call: Recorder, tolerance: float) -> None:
    hidden = call.inputs["hidden_states"]
    keys, values = dispatch_seam.probe_keys(call.attention, hidden, call.inputs)
    if _error(values, call.values) > tolerance:
        raise WrongLayoutError("a layer's keys and values do not come from its input alone")
    flipped = dispatch_seam.probe_keys(call.attention, hidden.flip(1), call.inputs)
    if max(_error(flipped[0].flip(2), keys), _error(flipped[1].flip(2), values)) > tolerance:
        raise WrongLayoutError("a token's keys or values depend on its position or its neighbours, rotation aside")


def _check_whole_model(model: PreTrainedModel, decoder: Decoder, ids: Tensor, tolerance: float) -> None:
    base, base_cache_error = model(input_ids=ids)[0], _cache_error(model, ids)
    config = AdaptionPromptConfig(adapter_len=TOKENS + 1, adapter_layers=len(decoder.attentions))
    plan = make_plan(model, config)
    tuner = AdaptionPromptTuner(model, Record(model, decoder, Holder.PEFT_MODEL), "self_check", plan)
    try:
        if _error(model(input_ids=ids)[0], base) > tolerance:
            raise WrongLayoutError("a zero gate changes its output")
        for prompt in model.modules():
            if isinstance(prompt, GatedPrompt):
                prompt.get_parameter(GATE).fill_(0.5)
        if not 0 < _error(model(input_ids=ids)[0], base) < torch.finfo().max:
            raise WrongLayoutError("an open gate does not reach its output")
        if _cache_error(model, ids) > 2 * base_cache_error + tolerance:
            raise WrongLayoutError("cached decoding with a prompt differs from a full pass")
    finally:
        tuner.unload()


def _cache_error(model: PreTrainedModel, ids: Tensor) -> float:
    if not model.can_generate():
        return 0.0
    options = {"do_sample": False, "num_beams": 1, "output_logits": True, "return_dict_in_generate": True}
    result = model.generate(ids, attention_mask=torch.ones_like(ids), min_new_tokens=2, max_new_tokens=2, **options)
    return _error(result.logits[-1], model(input_ids=result.sequences[:, :-1])[0][:, -1])
