"""Each example gets the paper's noise, once, and only in a training pass."""

import copy
import pickle
import random

import peft
import pytest
import torch
import transformers
from tiny import IDS, VOCAB, generate, lora_config, needs, new_adapter, prompt_config, tiny_model, tokens
from torch.utils._python_dispatch import TorchDispatchMode
from training import evaluate_every, first_layer_inputs, plain_trainer, sft_trainer

from trl_gqa_adapter import NEFTuneCallback, unpatch
from trl_gqa_adapter.neftune.lengths import example_lengths
from trl_gqa_adapter.neftune.noise import EmbeddingNoise

BATCH = {"input_ids": tokens(2, 32)}
has_argument = needs("4.35", "neftune_noise_alpha")


def clean_embeddings(model, ids=BATCH["input_ids"]):
    with torch.no_grad():
        return model.get_input_embeddings()(ids)


def noise_of_each_pass(model, folder, batch=BATCH, callbacks=(NEFTuneCallback,), resume=None, **options):
    trainer = plain_trainer(model, folder, callbacks, batch, **{"max_steps": 1, "learning_rate": 0.0, **options})
    with first_layer_inputs(model) as seen:
        trainer.train(resume_from_checkpoint=resume)
    return torch.stack([inputs for inputs, _ in seen]) - clean_embeddings(model, batch["input_ids"])


def assert_uniform(noise, alpha=5.0, length=None):
    """`noise` is one example's (tokens, width)."""
    bound = alpha / ((length or len(noise)) * noise.shape[-1]) ** 0.5
    assert 0.9 * bound < noise.abs().max() <= 1.001 * bound
    assert noise.std().item() == pytest.approx(bound / 3**0.5, rel=0.1)


def is_clean(model):
    with first_layer_inputs(model) as seen:
        model.train()(**BATCH)
    return torch.equal(seen[0][0], clean_embeddings(model))


def on(event, action):
    return type("Callback", (transformers.TrainerCallback,), {event: lambda *_, model, **__: action(model)})()


def crash(*_):
    raise MemoryError


@pytest.mark.parametrize("patched", [True, False])
@pytest.mark.parametrize("method", [None, lora_config, prompt_config])
def test_class_and_instance(base, tmp_path, method, patched):
    if not patched:
        unpatch()
        base = tiny_model(num_key_value_heads=8)
        method = method and lora_config
    model = new_adapter(base, method()) if method else base
    assert_uniform(noise_of_each_pass(model, tmp_path)[0, 0])
    assert_uniform(noise_of_each_pass(model, tmp_path, callbacks=[NEFTuneCallback(15)])[0, 0], alpha=15)
    assert is_clean(model)


@pytest.mark.parametrize("scale", ["example", "batch"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padded(base, tmp_path, side, scale):
    mask = torch.arange(32) < torch.tensor([[8], [32]])
    mask = mask.flip(1) if side == "left" else mask
    batch = {**BATCH, "attention_mask": mask.long()}
    noise = noise_of_each_pass(new_adapter(base), tmp_path, batch, [NEFTuneCallback(scale=scale)])[0]
    assert_uniform(noise[0, mask[0]], length=32 if scale == "batch" else 8)
    assert_uniform(noise[1])
    assert not noise[~mask].any()


def test_packed(base, tmp_path):
    batch = {"input_ids": tokens(1, 80), "position_ids": torch.cat([torch.arange(n) for n in (8, 48, 24)])[None]}
    for example in noise_of_each_pass(base, tmp_path, batch)[0, 0].split([8, 48, 24]):
        assert_uniform(example)


@pytest.mark.parametrize("seed", range(30))
def test_lengths_in_every_way_that_a_batch_can_state_them(seed):
    draw = random.Random(seed)
    lengths = [draw.randint(1, 6) for _ in range(draw.randint(1, 4))]
    left, right = draw.randint(0, 3), draw.randint(0, 3)

    def row(values, fill=0):
        return torch.tensor([[fill] * left + values + [fill] * right])

    expected = row([length for length in lengths for _ in range(length)])
    numbers = row([number for number, length in enumerate(lengths, 1) for _ in range(length)])
    positions = row([position for length in lengths for position in range(length)], fill=draw.choice([0, 1]))
    square = ((numbers == numbers.T) & (numbers > 0)).tril()[None, None]
    boundaries = torch.tensor([left, *lengths]).cumsum(0).int()
    for inputs in (
        {"attention_mask": numbers},
        {"attention_mask": numbers > 0, "position_ids": positions},
        {"attention_mask": numbers > 0, "cu_seq_lens_q": boundaries},
        {"attention_mask": square},
        {"attention_mask": square[0]},
        {"attention_mask": ~square if sum(lengths) > 1 else square},  # one token alone cannot tell the two apart
        {"attention_mask": square.float()},
        {"attention_mask": {"full_attention": torch.where(square, 0.0, torch.finfo().min)}},
    ):
        assert torch.equal(example_lengths(tokens(*expected.shape) * (expected > 0), inputs), expected), inputs


def test_a_hole_in_the_mask_does_not_split_an_example():
    inputs = {"attention_mask": torch.tensor([[1, 1, 1, 0, 1]]), "position_ids": torch.tensor([[0, 1, 2, 1, 3]])}
    assert example_lengths(tokens(1, 5), inputs).tolist() == [[4, 4, 4, 0, 4]]


@needs("4.57", "TRL's packing with example boundaries")
@pytest.mark.parametrize("layout", [{"packing": True}, {"padding_free": True, "max_length": None}, {}])
def test_sft_trainers_own_batches(base, tmp_path, layout):
    trainer = sft_trainer(base, tmp_path, prompt_config(), [NEFTuneCallback], max_steps=1, **layout)
    collate, batches = trainer.data_collator, []
    trainer.data_collator = lambda rows: batches.append(collate(rows)) or batches[-1]
    with first_layer_inputs(base) as seen:
        trainer.train()
    batch = batches[0]
    noise = seen[0][0] - clean_embeddings(base, batch["input_ids"])
    if layout:
        examples = noise[0].tensor_split((batch["position_ids"][0] == 0).nonzero()[1:, 0])
    else:
        examples = [row[mask.bool()] for row, mask in zip(noise, batch["attention_mask"], strict=True)]
    assert len(examples) > 1
    for example in examples:
        assert_uniform(example)


def test_evaluation_generation_and_reference_passes_are_clean(base, tmp_path):
    def sample(model):
        with torch.no_grad():
            model.train()(**BATCH)
        generate(model.train())

    callbacks = [NEFTuneCallback, on("on_step_end", sample)]
    trainer = plain_trainer(base, tmp_path, callbacks, BATCH, learning_rate=0.0, **evaluate_every(2))
    with first_layer_inputs(base) as seen:
        trainer.train()
    table = base.get_input_embeddings().weight
    is_noisy = [not (inputs[..., None, :] == table).all(-1).any(-1).all() for inputs, _ in seen]
    assert is_noisy == [with_grad for _, with_grad in seen] and sum(is_noisy) == 4


def test_eval_mode_and_copies_are_clean_during_training(base, tmp_path):
    results = []

    def check(model):
        results.extend(map(is_clean, (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)))))
        results.append(torch.equal(model.eval().get_input_embeddings()(IDS), clean_embeddings(model, IDS)))

    plain_trainer(base, tmp_path, [NEFTuneCallback, on("on_step_end", check)], BATCH, max_steps=1).train()
    assert results == [False, True, True, True]


@pytest.mark.parametrize("patched", [True, False])
def test_a_crash_leaves_no_noise_and_a_retry_does_not_double_it(base, tmp_path, patched):
    if not patched:
        unpatch()
    with base.lm_head.register_forward_hook(crash), pytest.raises(MemoryError):
        noise_of_each_pass(base, tmp_path)
    assert is_clean(base)
    assert not noise_of_each_pass(base, tmp_path, callbacks=[]).any()
    assert_uniform(noise_of_each_pass(base, tmp_path, callbacks=[NEFTuneCallback(2)])[0, 0], alpha=2)


def test_auto_find_batch_size(base, tmp_path):
    failures = [RuntimeError("CUDA out of memory.")]

    def fail_once(model):
        if failures:
            raise failures.pop()

    callbacks = [NEFTuneCallback, on("on_step_begin", fail_once)]
    assert_uniform(noise_of_each_pass(base, tmp_path, callbacks=callbacks, auto_find_batch_size=True)[0, 0])
    assert not failures


def test_model_init(tmp_path):
    results = []
    callbacks = [NEFTuneCallback, on("on_step_end", lambda model: results.append(is_clean(model)))]
    plain_trainer(None, tmp_path, callbacks, BATCH, model_init=lambda: tiny_model(), max_steps=1).train()
    assert results == [False]


@has_argument
def test_the_trainers_argument_gets_this_implementation(base, tmp_path):
    batch = {**BATCH, "attention_mask": (torch.arange(32) < torch.tensor([[8], [32]])).long()}
    noise = noise_of_each_pass(base, tmp_path, batch, callbacks=[], neftune_noise_alpha=15.0)
    assert_uniform(noise[0, 0, :8], alpha=15)
    assert is_clean(base)


@has_argument
@pytest.mark.parametrize("patched", [True, False])
@pytest.mark.parametrize("callback", [NEFTuneCallback, NEFTuneCallback(15)])
def test_argument_and_callback_add_noise_once(base, tmp_path, callback, patched):
    if not patched:
        unpatch()
    assert_uniform(noise_of_each_pass(base, tmp_path, callbacks=[callback], neftune_noise_alpha=15.0)[0, 0], alpha=15)


@has_argument
def test_bad_or_conflicting_arguments(base, tmp_path):
    with pytest.raises(ValueError, match="noise_alpha=5.0, but neftune_noise_alpha has 15"):
        plain_trainer(base, tmp_path, [NEFTuneCallback(5.0)], neftune_noise_alpha=15.0)
    with pytest.raises(ValueError, match="neftune_noise_alpha must be"):
        plain_trainer(base, tmp_path, neftune_noise_alpha=-1.0).train()
    assert not noise_of_each_pass(base, tmp_path, neftune_noise_alpha=0.0).any()


def test_two_callbacks(base, tmp_path):
    assert_uniform(noise_of_each_pass(base, tmp_path, callbacks=[NEFTuneCallback(9), NEFTuneCallback])[0, 0], alpha=9)
    for first in (0, 9):
        with pytest.raises(ValueError, match="second NEFTuneCallback"):
            noise_of_each_pass(base, tmp_path, callbacks=[NEFTuneCallback(first), NEFTuneCallback(3)])


@pytest.mark.parametrize("alpha", [-1, float("nan"), float("inf"), "5", None])
def test_a_bad_alpha_is_refused(alpha):
    with pytest.raises(ValueError, match="noise_alpha"):
        NEFTuneCallback(alpha)


def test_zero_is_off(base, tmp_path):
    assert not noise_of_each_pass(base, tmp_path, callbacks=[NEFTuneCallback(0)]).any()


def test_a_resumed_run_draws_the_same_noise(base, tmp_path):
    options = {"max_steps": 3, "gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 1}
    model = peft.get_peft_model(base, prompt_config())
    unbroken = noise_of_each_pass(model, tmp_path, **options)
    resumed = noise_of_each_pass(model, tmp_path, resume=str(tmp_path / "checkpoint-1"), **options)
    assert len(unbroken.unique(dim=0)) == 6
    assert torch.equal(resumed, unbroken[2:])


def test_the_global_random_stream_is_left_alone(base, tmp_path):
    def stream_after(callbacks):
        noise_of_each_pass(base, tmp_path, callbacks=callbacks)
        return torch.get_rng_state()

    assert torch.equal(stream_after([NEFTuneCallback]), stream_after([]))


def test_no_value_goes_to_the_host():
    """A meta tensor has no values, so anything that would wait for the device raises."""
    inputs = {"attention_mask": torch.ones(1, 9), "position_ids": torch.ones(1, 9), "cu_seq_lens_q": torch.ones(3)}
    on_meta = {name: value.long().to("meta") for name, value in inputs.items()}
    assert example_lengths(on_meta["position_ids"], on_meta).shape == (1, 9)

    class Operators(TorchDispatchMode):
        seen = set()

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            self.seen.add(operator.__name__.partition(".")[0])
            return operator(*args, **(kwargs or {}))

    model = tiny_model().train()
    EmbeddingNoise(model, 5.0, "example", lambda: True)
    with Operators():
        model.get_input_embeddings()(IDS)
    assert "uniform_" in Operators.seen and not Operators.seen & {"_local_scalar_dense", "nonzero"}


def test_an_encoder_decoder(tmp_path):
    config = transformers.T5Config(vocab_size=VOCAB, d_model=64, d_ff=8, num_layers=1, num_heads=1, dropout_rate=0)
    config.decoder_start_token_id = 0
    batch = {**BATCH, "attention_mask": (torch.arange(32) < torch.tensor([[8], [32]])).long()}
    noise = noise_of_each_pass(transformers.T5ForConditionalGeneration(config), tmp_path, batch)
    assert_uniform(noise[0, 0, :8])


def test_a_run_that_cannot_get_noise_raises(base, tmp_path):
    batch = {"inputs_embeds": clean_embeddings(base), "labels": BATCH["input_ids"]}
    with pytest.raises(RuntimeError, match="never called the model's input embeddings"):
        plain_trainer(base, tmp_path, [NEFTuneCallback], batch).train()


def test_a_compiled_model_that_already_ran(base, tmp_path):
    torch.compiler.reset()
    compiled = torch.compile(base.train(), backend="eager")
    before, noisy, after = (
        plain_trainer(compiled, tmp_path, callbacks, BATCH, max_steps=1, learning_rate=0.0).train().training_loss
        for callbacks in ([], [NEFTuneCallback(50)], [])
    )
    assert noisy != pytest.approx(before, rel=1e-3) and after == pytest.approx(before, rel=1e-5)
