"""SFTTrainer on two real processes under FSDP and DeepSpeed, against one process. LoRA is the control."""

import functools
from importlib.util import find_spec

import peft
import pytest
import torch
from accelerate.state import AcceleratorState
from sharded_worker import METHODS, SETUPS, STACKS, arguments, build_trainer, load_base, save_base
from tiny import assert_far, assert_near, logits, needs, needs_gpu, save, since, trained_adapter
from training import ROOT, assert_same, torchrun, visible_gpu

pytestmark = needs("4.57", "TRL's accelerate configs")


def why_not(setup):
    if setup.startswith("zero") and not find_spec("deepspeed"):
        return "needs deepspeed: tox run -m kernels"
    if SETUPS[setup].is_4bit and not find_spec("bitsandbytes"):
        return "needs bitsandbytes"
    return "DistributedConfig needs transformers 5.27" if setup == "at_load" and not since("5.27") else ""


# Each case takes many seconds, so the suite runs these, and `tox run -m kernels` every pair.
EVERYDAY = {
    "fsdp1": "v2",
    "fsdp1_flat": "llama_adapter",
    "fsdp1_sharded": "adaption_prompt",
    "fsdp1_4bit": "adaption_prompt",
    "fsdp2": "llama_adapter",
    "fsdp2_checkpointed": "v2",
    "fsdp2_sharded": "v2",
    "at_load": "v2",
}
LORA_IS_NOT_LOADED = [name for name in SETUPS if "fsdp1" in name] if since("5.0") else ["fsdp2", "fsdp2_checkpointed"]


def cases(*setups, methods=METHODS):
    def case(setup, method):
        marks = [pytest.mark.skipif(bool(why_not(setup)), reason=why_not(setup))]
        marks += [needs_gpu] * SETUPS[setup].needs_gpu
        if method == "lora" and setup in LORA_IS_NOT_LOADED:
            marks.append(pytest.mark.xfail(reason="a LoRA's checkpoint is not loaded, without us either", strict=True))
        return pytest.param(setup, method, marks=marks + [pytest.mark.every_pair] * (EVERYDAY.get(setup) != method))

    return pytest.mark.parametrize(("setup", "method"), [case(setup, method) for setup in setups for method in methods])


@pytest.fixture(scope="module")
def root(request, tmp_path_factory):
    """One launch runs every case that was selected, since starting takes longer than any of them."""
    folder = tmp_path_factory.mktemp("sharded")
    save_base(folder / "base")
    for seed, name in enumerate(("lower", "other")):
        torch.manual_seed(seed)
        save(trained_adapter(load_base(folder / "base")), folder / name)
    chosen = [item.callspec.params for item in request.session.items if item.module is request.module]
    pairs = {(each["setup"], each["method"]) for each in chosen if not why_not(each["setup"])}
    pairs |= {(setup, "lora") for setup, _ in pairs if setup == "zero3"}
    device = request.config.getoption("device")
    pairs = [f"{setup}:{method}" for setup, method in sorted(pairs) if device == "cuda" or not SETUPS[setup].needs_gpu]
    # The worker has a time limit of its own.
    torchrun(ROOT / "tests/support/sharded_worker.py", folder, *pairs, environment=visible_gpu(device), timeout=None)
    return folder


def ranks(root, setup, method):
    return [torch.load(root / setup / method / f"rank{rank}.pt") for rank in range(2)]


def saved(folder):
    return peft.load_peft_weights(str(folder), device="cpu")


@functools.cache
def one_process(root, method, is_4bit, copies_modules):
    """The adapter's tensors at the start, and at the best checkpoint."""
    AcceleratorState._reset_state(True)
    trainer = build_trainer(load_base(root / "base", is_4bit), method, arguments(root / "alone", 4), 0, copies_modules)
    start = {key: value.clone() for key, value in peft.get_peft_model_state_dict(trainer.model).items()}
    trainer.train()
    return start, peft.get_peft_model_state_dict(trainer.model)


@cases(*SETUPS)
def test_the_saved_adapter_is_that_of_one_process(root, setup, method):
    start, expected = one_process(root, method, SETUPS[setup].is_4bit, SETUPS[setup].copies_modules)
    actual = saved(root / setup / method / "first/best")
    assert actual.keys() == expected.keys()
    is_in_bf16 = setup.startswith("zero") or (method == "lora" and SETUPS[setup].is_4bit)  # by DeepSpeed, or by TRL
    for key, value in expected.items():
        rounding = 2**-8 * value.norm() * is_in_bf16
        assert (actual[key] - value).norm() <= 0.3 * (value - start[key]).norm() + rounding, key
    sharded_by = {"FullyShardedDataParallel", "DTensor", "DeepSpeedEngine"}
    assert all(rank["first"]["kinds"] & sharded_by for rank in ranks(root, setup, method))


@cases(*SETUPS, methods=["adaption_prompt", "llama_adapter", "v2"])
def test_the_log_has_the_size_of_the_whole_adapter(root, setup, method):
    tensors = saved(root / setup / method / "first/best")
    for kind in ("gate", "scale") if method == "v2" else ("gate",):
        size = torch.cat([value.flatten() for key, value in tensors.items() if key.endswith(kind)]).float().abs().mean()
        for rank in ranks(root, setup, method):
            assert rank["first"]["log"][f"adapter_{kind}"] == pytest.approx(size.item(), rel=1e-3)


@cases(*SETUPS)
def test_every_rank_ends_with_the_best_checkpoint(root, setup, method):
    first, second = (rank["first"] for rank in ranks(root, setup, method))
    assert_far(first[4], first[2])
    assert all(torch.equal(each, first[2]) for each in (second[2], first["best"], second["best"]))
    base = load_base(root / "base", SETUPS[setup].is_4bit)
    reloaded = peft.PeftModel.from_pretrained(base, str(root / setup / method / "first/best"))
    assert_near(logits(reloaded), first[2], 0.03)


@cases(*(name for name, setup in SETUPS.items() if setup.file))
def test_a_resumed_run_goes_on_exactly(root, setup, method):
    # There, accelerate restores no optimizer state, for LoRA either.
    forgets_momentum = setup == "fsdp1_sharded" or (setup == "fsdp2_sharded" and not since("5.0"))
    steps = (2,) if forgets_momentum else (2, 4)
    for rank in ranks(root, setup, method):
        assert_same(*({step: rank[run][step] for step in steps} for run in ("resumed", "first")))


@cases(*(name for name, setup in SETUPS.items() if setup.file), methods=["v2"])
def test_a_resumed_run_saves_the_step_sizes_that_it_took(root, setup, method):
    first, resumed = (root / setup / method / run / "checkpoint-4/adapter_config.json" for run in ("first", "resumed"))
    assert resumed.read_text() == first.read_text()


@cases("zero2", "zero3", "fsdp2", "fsdp1_sharded", "fsdp2_sharded", methods=STACKS)
def test_a_stack_resumes_only_over_its_own_lower_adapter(root, setup, method):
    for refusals in ranks(root, setup, method):
        assert refusals["first"] is None and refusals["resumed"] is None
        assert "with other values" in refusals["over_another"]


@cases("zero3", methods=["adaption_prompt", "llama_adapter", "v2"])
def test_zero3_releases_weights_and_stops_at_the_lowest_adapter(root, setup, method):
    (gathered, reached), (with_lora, _) = (ranks(root, setup, each)[0]["first"]["zero3"] for each in (method, "lora"))
    assert gathered <= with_lora
    assert reached == ({1, 2} if method == "adaption_prompt" else {0, 1, 2})  # the others train more than the top
