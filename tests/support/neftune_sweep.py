"""One training step with transformers' NEFTune and with ours, on a tiny model of every text type that builds.

python tests/support/neftune_sweep.py [TYPE ...]
"""

import collections
import contextlib
import copy
import sys
import tempfile
import warnings

import torch
import transformers
from accelerate.state import AcceleratorState
from family_models import OVERRIDES, SMALL
from tiny import SHAPE, tokens
from training import plain_trainer
from transformers.models.auto import modeling_auto

import trl_gqa_adapter

ALPHA, TOKENS, LENGTHS, TARGET_LENGTHS = 5.0, 12, (5, 12), (9, 3)
TARGET_IDS = 50
MOST_PARAMETERS = 60_000_000
KINDS = {
    "causal": (transformers.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "seq2seq": (transformers.AutoModelForSeq2SeqLM, modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
    "classifier": (
        transformers.AutoModelForSequenceClassification,
        modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    ),
}
# Each applies only to the configs that have it.
TINY = {
    **SHAPE,
    **SMALL,
    **dict.fromkeys(["d_model", "n_embd", "dim", "emb_dim", "embedding_size", "pooler_hidden_size"], 64),
    **dict.fromkeys(["d_ff", "d_inner", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim", "hidden_dim", "dff"], 48),
    **dict.fromkeys(["n_layer", "n_layers", "num_layers", "encoder_layers", "decoder_layers", "depth"], 2),
    **dict.fromkeys(["num_decoder_layers", "num_encoder_layers"], 2),
    **dict.fromkeys(["n_head", "n_heads", "num_heads", "encoder_attention_heads", "decoder_attention_heads"], 8),
    **dict.fromkeys(["d_kv", "d_head", "rotary_dim", "attention_window"], 8),
    **dict.fromkeys(["src_vocab_size", "tgt_vocab_size", "decoder_vocab_size", "vocab_size_per_layer_input"], 96),
    "decoder_start_token_id": 1,
}
AWKWARD = {
    "big_bird": {"block_size": 1, "num_random_blocks": 1},
    "esmc": {"num_key_value_heads": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "num_hidden_layers": 2},
    "layoutlmv3": {"coordinate_size": 8, "shape_size": 16},
    "lilt": {"hidden_size": 96},
    "luke": {"entity_vocab_size": 8},
    "reformer": {
        "attn_layers": ["local"],
        "axial_pos_embds": False,
        "local_attn_chunk_length": 4,
        "num_hidden_layers": 1,
    },
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(config, model_type):
    fields = config.to_dict()
    options = {name: value for name, value in TINY.items() if name in fields}
    if "kv_lora_rank" in fields:
        options["num_key_value_heads"] = SHAPE["num_attention_heads"]
    for name in getattr(config, "sub_configs", ()):
        if isinstance(inner := getattr(config, name, None), transformers.PretrainedConfig):
            options[name] = {"model_type": inner.model_type, **tiny_config(inner, inner.model_type)}
    return {**options, **OVERRIDES.get(model_type, {}), **AWKWARD.get(model_type, {})}


def build(kind, model_type):
    options = tiny_config(transformers.AutoConfig.for_model(model_type), model_type)
    config = transformers.AutoConfig.for_model(model_type, **{"pad_token_id": 0, **options})
    if model_type == "reformer":
        config.is_decoder = kind == "causal"
    if config.is_encoder_decoder and kind != "causal":
        config.decoder_start_token_id = 1
    with torch.device("meta"):
        if KINDS[kind][0].from_config(copy.deepcopy(config)).num_parameters() > MOST_PARAMETERS:
            raise ValueError("it has no tiny shape")
    torch.manual_seed(0)
    return KINDS[kind][0].from_config(config).float()


def padded(lengths, ids):
    """Rows that end in the end token, which an encoder-decoder classifies from."""
    columns, ends = torch.arange(ids.shape[1]), torch.tensor(lengths)[:, None]
    return torch.where(columns == ends - 1, 2, ids) * (columns < ends)


def batch_for(model, kind):
    """Sources and targets have different tokens, so that a look-up's ids tell whose they are."""
    ids, targets = padded(LENGTHS, tokens(2, TOKENS) % 40 + 3), padded(TARGET_LENGTHS, tokens(2, 9) % 40 + TARGET_IDS)
    batch = {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": torch.tensor([0, 1])}
    if kind != "classifier":
        labels = targets if kind == "seq2seq" and model.config.is_encoder_decoder else ids
        batch["labels"] = labels.masked_fill(labels == 0, -100)
    if model.config.model_type == "fsmt":  # it does not shift its labels itself
        batch["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(batch["labels"].clone())
    return batch


def train_one_step(model, kind):
    """Returns (ids, noise against the table's rows) for each look-up in a table of words."""
    look_ups, words = [], model.get_input_embeddings()

    def watch(table, args, output):
        if torch.is_grad_enabled() and (args[0] > 2).any():
            gain = getattr(table, "embed_scale", 1)
            look_ups.append((args[0], ((output - table.forward(*args)) / gain).detach()))

    class Watch(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            for name, module in model.named_modules():
                if module is words or name.endswith((".embed_tokens", ".word_embeddings")):
                    module.register_forward_hook(watch)

    AcceleratorState._reset_state(True)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None):
        options = {"max_steps": 1, "neftune_noise_alpha": ALPHA, "learning_rate": 0.0}
        plain_trainer(model, folder, [Watch], batch_for(model, kind), **options).train()
    return look_ups


def check_noise(look_ups, source):
    assert look_ups, "the input embeddings are never called"
    for ids, noise in look_ups:
        if len(ids) != len(LENGTHS):  # time-major
            ids, noise = ids.transpose(0, 1), noise.transpose(0, 1)
        if torch.equal(ids[:, -TOKENS:].long(), source):  # after any tokens of the model's own
            ids, noise = source, noise[:, -TOKENS:]
        for row, length in zip(noise, TARGET_LENGTHS if (ids >= TARGET_IDS).any() else LENGTHS, strict=True):
            sizes = row[:length].abs().amax(-1) / (ALPHA / (length * row.shape[-1]) ** 0.5)
            assert sizes.min() > 0.7 and 0.9 < sizes.max() < 1.01, f"noise of {sizes.min():.2f} to {sizes.max():.2f}"


def verdict(kind, model_type):
    """The first word is its group in the counts."""
    try:
        model = build(kind, model_type)
    except Exception as error:
        return f"unbuilt: {error!r}"
    try:
        trl_gqa_adapter.unpatch()
        train_one_step(copy.deepcopy(model), kind)
    except Exception as error:
        return f"untrainable: with stock, {error!r}"
    finally:
        trl_gqa_adapter.patch()
    try:
        with warnings.catch_warnings(record=True) as notices:
            warnings.simplefilter("always")
            look_ups = train_one_step(model, kind)
        if notice := next((each.message for each in notices if "NEFTune" in str(each.message)), None):
            return f"warned: {notice}"
        check_noise(look_ups, batch_for(model, kind)["input_ids"])
    except Exception as error:
        return f"FAILED: {error!r}"
    return "right"


if __name__ == "__main__":
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    counts = collections.Counter()
    for kind, (_, types) in KINDS.items():
        for model_type in (name for name in types if name in sys.argv[1:] or not sys.argv[1:]):
            found = verdict(kind, model_type)
            counts[kind, found.partition(":")[0]] += 1
            print(kind, model_type, " ".join(found.split())[:200], flush=True)
    for (kind, group), count in sorted(counts.items()):
        print(f"{kind}, {group}: {count}")
    sys.exit(any(group == "FAILED" for _, group in counts))
