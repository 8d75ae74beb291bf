"""V2 on projections of other classes and storage types."""

import copy

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import (
    assert_far,
    assert_near,
    assert_refused_untouched,
    logits,
    needs,
    new_adapter,
    prompt_config,
    save,
    trained_adapter,
    v2_config,
)
from torch import nn
from training import assert_same
from transformers.pytorch_utils import Conv1D

from trl_gqa_adapter import AdapterError


class Opaque(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.register_buffer("qweight", linear.weight.data.T)

    def forward(self, x):
        return x @ self.qweight


class QuantLinear(Opaque):
    """As auto-gptq's."""

    def __init__(self, linear):
        super().__init__(linear)
        self.infeatures, self.outfeatures = linear.in_features, linear.out_features


class EetqLinear(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.register_buffer("weight", linear.weight.data.T)

    def forward(self, x):
        return x @ self.weight


def as_conv1d(linear):
    conv = Conv1D(linear.out_features, linear.in_features)
    conv.weight.data = linear.weight.data.T.contiguous()
    return conv


def replaced(base, make):
    base = copy.deepcopy(base)
    for parent in list(base.model.layers.modules()):
        parent._modules.update({name: make(child) for name, child in parent.named_children() if name.endswith("_proj")})
    return base


@needs("4.37", "a Llama that calls its projections without reading them")
@pytest.mark.parametrize("make", [QuantLinear, EetqLinear, as_conv1d])
def test_each_linear_class_is_adapted(base, make, tmp_path):
    model = trained_adapter(base, v2_config(adapter_layers=0))
    other = peft.PeftModel.from_pretrained(replaced(base, make), save(model, tmp_path))
    assert_near(logits(other), logits(model))
    if make is as_conv1d:
        assert_near(logits(other.merge_and_unload()), logits(model))
    else:
        assert_refused_untouched(other, other.merge_and_unload, "quantized")


def test_one_that_cannot_be_read_is_refused(base):
    opaque = replaced(base, Opaque)
    with pytest.raises(AdapterError, match="q_proj is a Opaque.*in_features"):
        peft.get_peft_model(opaque, v2_config())


@needs("4.37", "a Llama that calls its projections without reading them")
def test_an_adapter_from_when_such_projections_were_passed_over(base, tmp_path):
    file = f"{save(trained_adapter(base, v2_config(adapter_layers=0)), tmp_path)}/adapter_model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    save_file({key: tensor * ("_proj" not in key) for key, tensor in tensors.items()}, file)
    expected = logits(peft.PeftModel.from_pretrained(copy.deepcopy(base), str(tmp_path)))
    save_file({key: tensor for key, tensor in tensors.items() if "_proj" not in key}, file)
    assert_near(logits(peft.PeftModel.from_pretrained(replaced(base, QuantLinear), str(tmp_path))), expected)
    assert_far(expected, logits(base))


@pytest.mark.parametrize(("name", "make_config"), [("mlp", v2_config), ("self_attn", prompt_config)])
def test_a_module_that_two_layers_share_is_refused(base, name, make_config):
    setattr(base.model.layers[2], name, getattr(base.model.layers[0], name))
    with pytest.raises(AdapterError, match=rf"Layers \[0, 2\] share one {name}"):
        peft.get_peft_model(base, make_config())
    assert not any("adaption" in key for key in base.state_dict())


def test_a_weight_that_two_layers_share_is_not_merged_into(base):
    base.model.layers[2].mlp.up_proj.weight = base.model.layers[0].mlp.up_proj.weight
    model = trained_adapter(base, v2_config(adapter_layers=0))
    assert_refused_untouched(model, model.merge_and_unload, "another module shares")


@pytest.mark.parametrize("safe_merge", [False, True])
def test_a_merge_that_would_overflow_changes_nothing(base, safe_merge):
    base.model.layers[2].mlp.down_proj.weight.data[:, 0] = 65000
    model = trained_adapter(base.half(), v2_config(adapter_layers=0))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(AdapterError, match="NaN or inf into mlp.down_proj of layer 2"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert_same(model.state_dict(), before)


@pytest.mark.parametrize("block", [None, (1, 64), (16, 20)])
def test_fp8_weights_get_the_step_sizes_of_their_true_values(base, block):
    def in_fp8(linear):
        rows, columns = block or linear.weight.shape
        shape = (-(-linear.out_features // rows), -(-linear.in_features // columns))
        scales = linear.weight.data.abs().max() / 448 * (1 + torch.rand(shape))
        by_element = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
        codes = linear.weight.data / by_element[: linear.out_features, : linear.in_features]
        linear.weight, linear.block_size = nn.Parameter(codes.to(torch.float8_e4m3fn)), block
        linear.weight_scale_inv = nn.Parameter(scales if block else scales.squeeze())
        return linear

    models = (new_adapter(each, v2_config()) for each in (base, replaced(base, in_fp8)))
    assert_same(*({key: value for key, value in each.named_buffers() if key.endswith(".scales")} for each in models))


def test_a_massive_activation_does_not_overflow_fp16(base):
    down = base.half().model.layers[0].mlp.down_proj
    down.weight.data[:, :8] *= 0.01
    down.register_forward_pre_hook(lambda _, args: args[0].index_fill(-1, torch.arange(8), 60000))
    for _ in range(12):
        assert torch.equal(logits(new_adapter(base, v2_config())), logits(base))
