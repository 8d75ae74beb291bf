"""NEFTune on models that do anything but one look-up of the batch as it came."""

import gc
import warnings
import weakref

import pytest
import torch
import transformers
from family_models import family_model
from neftune_sweep import verdict
from tiny import IDS, VOCAB, lora_config, needs, new_adapter, tiny_model, tokens
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from training import plain_trainer

from trl_gqa_adapter import AdapterError, NEFTuneCallback, patch, unpatch
from trl_gqa_adapter.neftune.noise import EmbeddingNoise

WIDTH, LENGTHS = 128, torch.tensor([3, 6, 4, 6, 5, 2])
MASK = torch.arange(6) < LENGTHS[:, None]  # square, so that a transpose has the same shape
BATCH = {"input_ids": tokens(6, 6) * MASK, "attention_mask": MASK.long()}
BOUNDS = MASK * 5 / (LENGTHS[:, None] * WIDTH) ** 0.5


class Remote(transformers.PreTrainedModel):
    """`embed(table, ids)` is what remote code does. The table is all zeros, so its output is the noise."""

    config_class = transformers.PretrainedConfig

    def __init__(self, embed=lambda table, ids: table(ids)):
        super().__init__(transformers.PretrainedConfig(pad_token_id=0))
        self.words, self.embed, self.seen = (
            torch.nn.Embedding.from_pretrained(torch.zeros(VOCAB, WIDTH), False),
            embed,
            [],
        )

    def get_input_embeddings(self):
        return self.words

    def forward(self, input_ids, attention_mask=None, labels=None):
        output = self.embed(self.words, input_ids)
        self.seen.append(output.detach())
        return {"loss": output.square().sum()}


def train(model, folder, batch=BATCH, callbacks=(NEFTuneCallback,), **options):
    """Returns NEFTune's warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        plain_trainer(model, folder, callbacks, batch, **{"max_steps": 2, "learning_rate": 0.0, **options}).train()
    return [str(each.message) for each in caught if "NEFTune" in str(each.message)]


def assert_bounds(noise, bounds=BOUNDS):
    largest = noise.abs().amax(-1)
    assert ((0.9 * bounds <= largest) & (largest <= 1.001 * bounds)).all(), largest / bounds


def pad(ids, value=0):
    return torch.nn.functional.pad(ids, (0, 2), value=value)


TRACEABLE = {
    "rows": lambda table, ids: torch.cat([table(row) for row in ids.split(1)]),
    "flat rows": lambda table, ids: torch.stack([table(row) for row in ids]),
    "copied rows": lambda table, ids: torch.cat([table(row.clone()) for row in ids.split(1)]),
    "pieces": lambda table, ids: torch.cat([table(ids[:, :2]), table(ids[:, 2:])], 1),
    "flattened": lambda table, ids: table(ids.flatten()).view(6, 6, -1),
    "time-major": lambda table, ids: table(ids.T).transpose(0, 1),
    "time-major copy": lambda table, ids: table(ids.T.contiguous()).transpose(0, 1),
    "reordered": lambda table, ids: table(ids.flip(0)).flip(0),
    "padded inside": lambda table, ids: table(pad(ids))[:, :6],
    "prefixed": lambda table, ids: table(torch.nn.functional.pad(ids, (2, 0), value=7))[:, 2:],
    "tokens replaced": lambda table, ids: table(ids.masked_fill(ids % 2 == 1, 0)),
    "twice": lambda table, ids: [table(ids), table(ids)][1],
    "by keyword": lambda table, ids: table(input=ids),
}


@pytest.mark.parametrize("way", TRACEABLE)
def test_each_token_gets_its_own_examples_noise(way, tmp_path):
    model = Remote(TRACEABLE[way])
    assert not train(model, tmp_path)
    assert_bounds(model.seen[0])


@pytest.mark.parametrize(
    ("embed", "length"),
    [(lambda table, ids: table(pad(ids, value=7)), 8), (lambda table, ids: table(ids[1][ids[1] > 0][:5]), 5)],
)
def test_an_unknown_length_gets_transformers_noise_and_one_warning(embed, length, tmp_path):
    model = Remote(embed)
    (warning,) = train(model, tmp_path)
    assert "transformers' own noise" in warning
    assert_bounds(model.seen[0], 5 / (length * WIDTH) ** 0.5)


def test_a_mask_that_does_not_fit_counts_as_unknown(tmp_path):
    model = Remote()
    assert len(train(model, tmp_path, {**BATCH, "attention_mask": MASK[:, :4].long()})) == 1
    assert_bounds(model.seen[0], 5 / (6 * WIDTH) ** 0.5)


KEYS, CAUSAL = MASK[:, None, None], torch.ones(6, 6).tril().bool()


@pytest.mark.parametrize("kind", ["keys", "keys in 4-D", "square", "causal"])
@pytest.mark.parametrize("form", ["visible", "hidden", "ones", "additive"])
def test_every_convention_of_mask(kind, form, tmp_path):
    visible = {"keys": MASK, "keys in 4-D": KEYS, "square": KEYS.expand(6, 1, 6, 6), "causal": KEYS & CAUSAL}[kind]
    forms = {"visible": visible, "hidden": ~visible, "ones": visible.float(), "additive": ~visible * -1e9}
    model = Remote()
    assert not train(model, tmp_path, {**BATCH, "attention_mask": forms[form]})
    assert_bounds(model.seen[0])


def test_two_towers_with_inputs_of_their_own(tmp_path):
    class Towers(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = Remote(), Remote()

        def forward(self, input_ids, attention_mask, labels):
            flipped = self.right(input_ids.flip(0), attention_mask.flip(0))
            return {"loss": self.left(input_ids, attention_mask)["loss"] + flipped["loss"]}

    model = Towers()
    assert not train(model, tmp_path)
    assert_bounds(model.left.seen[0])
    assert_bounds(model.right.seen[0].flip(0))


@pytest.mark.parametrize("told_by", ["labels", "decoder_attention_mask", "padding"])
@pytest.mark.parametrize("with_lora", [False, True])
@pytest.mark.parametrize("model_type", ["t5", "bart"])
def test_a_decoder_uses_each_targets_length(model_type, with_lora, told_by, tmp_path):
    sizes = {"d_model": WIDTH, "num_layers": 1, "d_ff": 8, "encoder_layers": 1, "decoder_layers": 1}
    ids = {"vocab_size": VOCAB, "pad_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 0}
    model = transformers.AutoModelForSeq2SeqLM.from_config(
        transformers.AutoConfig.for_model(model_type, **sizes, **ids)
    )
    table, seen = model.get_decoder().embed_tokens, []
    table.weight.data.zero_()
    targets = torch.where(torch.arange(6) == LENGTHS[:, None] - 1, 2, BATCH["input_ids"]).flip(0)
    batch = {**BATCH, "labels": targets.masked_fill(targets == 0, -100)}
    if told_by != "labels":
        batch["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(batch["labels"])
    if told_by == "decoder_attention_mask":
        batch["decoder_attention_mask"] = MASK.flip(0).long()
    if with_lora:
        model = new_adapter(model, lora_config(target_modules=["q", "q_proj"], task_type="SEQ_2_SEQ_LM"))
        table = model.get_decoder().embed_tokens

    class Watch(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            table.register_forward_hook(lambda _, args, output: seen.append(output.detach()))

    smoothing = {"label_smoothing_factor": 0.1, "label_names": ["labels"]} if told_by == "padding" else {}
    assert not train(model, tmp_path, batch, [NEFTuneCallback, Watch], max_steps=1, **smoothing)
    assert_bounds(seen[-1].flip(0))


@needs("4.51", "these types")
@pytest.mark.parametrize("model_type", ["gemma", "gemma3_text", "biogpt"])
def test_batch_scale_is_the_size_of_transformers_own(model_type, tmp_path):
    def size(callbacks):
        model, seen = family_model(model_type), []
        table = model.get_input_embeddings()

        class Watch(transformers.TrainerCallback):
            def on_step_begin(self, *args, **kwargs):
                table.register_forward_hook(lambda _, args, out: seen.append((out - table.forward(*args)).abs().max()))

        train(model, tmp_path, {"input_ids": IDS}, [*callbacks, Watch], neftune_noise_alpha=5.0, max_steps=1)
        return seen[0].item()

    unpatch()
    expected = size([])
    patch()
    assert size([NEFTuneCallback(scale="batch")]) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("way", ["rows", "time-major copy"])
def test_a_checkpoint_around_the_look_up_gets_the_same_noise_again(way, reentrant, tmp_path):
    def gradient(embed):
        model, found = Remote(embed), []
        model.words.weight.register_hook(found.append)
        train(model, tmp_path, max_steps=1)
        return found[0]

    def inside(table, ids, one):
        return (TRACEABLE[way](table, ids) * one).sin()

    one = torch.ones((), requires_grad=True)
    expected = gradient(lambda table, ids: inside(table, ids, one))
    found = gradient(lambda table, ids: checkpoint(inside, table, ids, one, use_reentrant=reentrant))
    assert expected.any() and torch.equal(found, expected)


@pytest.mark.parametrize("second_pass", ["in the backward pass", "after rewinding", "a reference's"])
def test_a_cached_loss_is_refused_and_a_reference_pass_is_not(second_pass, tmp_path):
    model = Remote(lambda table, ids: torch.nn.functional.dropout(table(ids), 0.1))
    trainer = plain_trainer(model, tmp_path, [NEFTuneCallback], BATCH, max_steps=1)

    def compute_loss(model, inputs, **_):
        start = torch.get_rng_state()
        with torch.no_grad():
            loss = model(**inputs)["loss"]
        if second_pass == "in the backward pass":
            loss.requires_grad_().register_hook(torch.enable_grad()(lambda _: model(**inputs)["loss"].backward()))
            return loss * 1
        if second_pass == "after rewinding":
            torch.set_rng_state(start)
        return model(**inputs)["loss"]

    trainer.compute_loss = compute_loss
    if second_pass == "a reference's":
        trainer.train()
        assert [bool(each.any()) for each in model.seen] == [False, True]
    else:
        with pytest.raises(AdapterError, match="embeds each batch twice"):
            trainer.train()


@pytest.mark.parametrize("patched", [True, False])
@pytest.mark.parametrize("where", ["forward", "callback"])
def test_a_crash_frees_the_trainer_and_its_optimizer(where, patched, tmp_path):
    class Crash(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            raise MemoryError

    if not patched:
        unpatch()
    model = tiny_model()
    trainer = plain_trainer(model, tmp_path, [NEFTuneCallback, Crash])
    crash = Crash().on_step_end if where == "forward" else lambda *_: None
    with model.lm_head.register_forward_hook(crash), pytest.raises(MemoryError) as caught:
        trainer.train()
    table = model.train().get_input_embeddings()
    assert torch.equal(table(IDS), table.weight[IDS])  # while the traceback still holds the run's frames
    assert not (patched and table._forward_hooks)
    references = [weakref.ref(trainer), weakref.ref(trainer.optimizer)]
    del trainer, caught
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@needs("4.35", "neftune_noise_alpha")
def test_a_run_that_stock_trains_without_noise_trains_and_says_so(tmp_path):
    model = Remote(lambda table, ids: torch.nn.functional.embedding(ids, table.weight))
    (warning,) = train(model, tmp_path, callbacks=[], neftune_noise_alpha=5.0)
    assert "added no noise" in warning and len(model.seen) == 2


@needs("4.35", "neftune_noise_alpha")
def test_a_vision_model_gets_transformers_noise(tmp_path):
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**sizes, image_size=8, patch_size=4))
    table, seen = model.get_input_embeddings(), []

    class Watch(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            table.register_forward_hook(lambda _, args, out: seen.append(out - table.forward(*args)))

    batch = {"pixel_values": torch.randn(2, 3, 8, 8), "labels": torch.tensor([0, 1])}
    assert len(train(model, tmp_path, batch, [Watch], neftune_noise_alpha=5.0)) == 1
    assert_bounds(seen[0], 5 / (4 * WIDTH) ** 0.5)


@pytest.mark.parametrize("way", TRACEABLE)
def test_tracing_a_look_up_reads_no_value_on_the_host(way):
    class Operators(TorchDispatchMode):
        seen = set()

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            self.seen.add(operator.__name__.partition(".")[0])
            return operator(*args, **(kwargs or {}))

    model = Remote(TRACEABLE[way]).train()
    EmbeddingNoise(model, 5.0, "example", lambda: True)
    with Operators():
        model(BATCH["input_ids"], attention_mask=~(KEYS & CAUSAL))
    assert "uniform_" in Operators.seen and not Operators.seen & {"_local_scalar_dense", "nonzero", "equal"}


AWKWARD = {
    "causal": ["biogpt", "cpmant", "gemma3", "gpt2", "xlnet"],
    "seq2seq": ["bart", "encoder-decoder", "fsmt", "led", "prophetnet", "seamless_m4t", "t5"],
    "classifier": ["bart", "big_bird", "funnel", "longformer", "xlnet"],
}


@needs("5.27", "the sweep's tiny shapes")
@pytest.mark.parametrize(("kind", "model_type"), [(kind, name) for kind in AWKWARD for name in AWKWARD[kind]])
def test_the_sweeps_awkward_types(kind, model_type):
    assert verdict(kind, model_type) == "right"
