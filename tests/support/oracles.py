"""What LLaMA-Adapter must compute. Nothing here uses PEFT or the plugin."""

import copy
import inspect
import sys

import torch
from torch.nn.functional import linear, silu


def llama_logits(base, prompts, ids, saved=None):
    """Llama or Mistral on one unpadded example, in float64, from the weights alone. `saved` is a V2 adapter's file."""
    saved = {key.removeprefix("base_model.model."): tensor.double() for key, tensor in (saved or {}).items()}
    config, weights = base.config, {name: tensor.double() for name, tensor in base.state_dict().items()}
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    shared = [head // (heads // kv_heads) for head in range(heads)]
    rope_base = (getattr(config, "rope_parameters", None) or {}).get("rope_theta") or config.rope_theta

    def gain(name):
        return 1 + saved.get(f"{name}.adaption_scale", 0)

    def project(x, name):
        y = linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias")) * gain(name)
        has_term = f"{name}.adaption_up" in saved
        return y + x @ saved[f"{name}.adaption_down"].T @ saved[f"{name}.adaption_up"].T if has_term else y

    def normalise(x, name):
        size = (x.square().mean(-1, keepdim=True) + config.rms_norm_eps).sqrt()
        return gain(name) * weights[f"{name}.weight"] * x / size

    def rotate(x):
        half = x.shape[-1] // 2
        angle = torch.arange(len(x)).double()[:, None, None] * rope_base ** (-torch.arange(half).double() / half)
        a, b = x[..., :half], x[..., half:]
        return torch.cat([a * angle.cos() - b * angle.sin(), b * angle.cos() + a * angle.sin()], -1)

    def keys_and_values(x, attention):
        return (project(x, f"{attention}.{p}_proj").unflatten(-1, (kv_heads, -1))[:, shared] for p in "kv")

    def attend(query, keys, values, bias=0):
        scores = torch.einsum("thd,shd->hts", query, keys) / query.shape[-1] ** 0.5 + bias
        return torch.einsum("hts,shd->thd", scores.softmax(-1), values)

    x = weights["model.embed_tokens.weight"][ids]
    causal = torch.full((len(ids), len(ids)), -torch.inf).triu(1)
    for index in range(config.num_hidden_layers):
        layer, attention = f"model.layers.{index}", f"model.layers.{index}.self_attn"
        h = normalise(x, f"{layer}.input_layernorm")
        query = rotate(project(h, f"{attention}.q_proj").unflatten(-1, (heads, -1)))
        keys, values = keys_and_values(h, attention)
        mixed = attend(query, rotate(keys), values, causal)
        if index in prompts:
            prompt, gate = (tensor.double() for tensor in prompts[index])
            mixed = mixed + gate[:, None] * attend(query, *keys_and_values(prompt[0], attention))
        x = x + project(mixed.flatten(1), f"{attention}.o_proj")
        h = normalise(x, f"{layer}.post_attention_layernorm")
        h = silu(project(h, f"{layer}.mlp.gate_proj")) * project(h, f"{layer}.mlp.up_proj")
        x = x + project(h, f"{layer}.mlp.down_proj")
    return project(normalise(x, "model.norm"), "lm_head")


def llama_batch_logits(base, prompts, ids, saved=None):
    return torch.stack([llama_logits(base, prompts, row, saved) for row in ids])


def with_scaled_outputs(base, saved):
    """A copy of any model, whose modules compute what a V2 adapter's file says."""
    model = copy.deepcopy(base)
    for key, scale in saved.items():
        path, _, kind = key.rpartition(".")

        def change(module, args, output, scale=scale, path=path):
            has_term = f"{path}.adaption_up" in saved
            term = args[0] @ (saved[f"{path}.adaption_up"] @ saved[f"{path}.adaption_down"]).T if has_term else 0
            return output * (1 + scale) + term

        if kind == "adaption_scale":
            model.get_submodule(path.removeprefix("base_model.model.")).register_forward_hook(change)
    return model


@torch.no_grad()
def family_logits(base, prompts, ids):
    """Any eager model. `prompts` is {attention module's path: (prompt, gate)}.

    A prompt token's keys and values are those that its layer makes when that token stands alone at position 0 of a
    real pass, where the model's own rotation does nothing. The family's own attention function gives the rest.
    """
    model = copy.deepcopy(base)
    adapted = {model.get_submodule(path): tensors for path, tensors in prompts.items()}
    modeling = sys.modules[type(next(iter(adapted))).__module__]
    installed = modeling.eager_attention_forward
    own_attention, states = inspect.unwrap(installed), {}

    def swap_in_prompt(module, args, kwargs):
        one_token_rows = adapted[module][0].transpose(0, 1)
        return ((one_token_rows, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": one_token_rows})

    def record(module, query, key, value, *args, **kwargs):
        states[module] = key[:, :, 0].double(), value[:, :, 0].double()
        return own_attention(module, query, key, value, *args, **kwargs)

    def add_prompt(module, query, *args, **kwargs):
        output, weights = own_attention(module, query, *args, **kwargs)
        for head in range(query.shape[1] if module in adapted else 0):
            keys, values = (x[:, head * x.shape[1] // query.shape[1]] for x in states[module])
            scores = query[:, head].double() @ keys.T * (kwargs.get("scaling") or query.shape[-1] ** -0.5)
            if cap := kwargs.get("softcap"):
                scores = cap * (scores / cap).tanh()
            output[:, :, head] += adapted[module][1].expand(query.shape[1])[head] * scores.softmax(-1) @ values
        return output, weights

    try:
        modeling.eager_attention_forward = record
        hooks = [module.register_forward_pre_hook(swap_in_prompt, with_kwargs=True) for module in adapted]
        model(input_ids=ids[:1, :1].repeat(next(iter(adapted.values()))[0].shape[1], 1), use_cache=False)
        for hook in hooks:
            hook.remove()
        modeling.eager_attention_forward = add_prompt
        return model(input_ids=ids, use_cache=False).logits
    finally:
        modeling.eager_attention_forward = installed
