"""One rank of tests/patches/trainer/test_sharded.py: SFTTrainer under the accelerate configs that TRL ships."""

import contextlib
import faulthandler
import os
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest import mock

import accelerate
import datasets
import peft
import torch
import transformers
import trl
import yaml
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import launch
from tiny import IDS, lora_config, prompt_config, save, since, tiny_model, tokens, v2_config
from training import SHORT, word_tokenizer

import trl_gqa_adapter.auto  # noqa: F401
from trl_gqa_adapter import AdapterError, LlamaAdapterConfig

METHODS = {
    "lora": lora_config,
    "adaption_prompt": prompt_config,
    "llama_adapter": lambda: LlamaAdapterConfig("CAUSAL_LM", adapter_layers=2, modules_to_save=["model.norm"]),
    "v2": v2_config,
}
STACKS = {"stack": "default", "named_stack": "upper"}  # the name of the adapter on top, which decides its folder


@dataclass
class Setup:
    file: str | None  # in trl/accelerate_configs
    changes: dict = field(default_factory=dict)
    is_4bit: bool = False
    options: dict = field(default_factory=dict)  # for SFTConfig
    copies_modules: bool = True
    needs_gpu: bool = False


SHARDED = {"fsdp_state_dict_type": "SHARDED_STATE_DICT"}
SETUPS = {
    "fsdp1": Setup("fsdp1"),
    "fsdp1_flat": Setup("fsdp1", {"fsdp_use_orig_params": False}, options={"gradient_checkpointing": True}),
    "fsdp1_sharded": Setup("fsdp1", SHARDED),
    "fsdp1_checkpointed": Setup("fsdp1", {"fsdp_activation_checkpointing": True}, needs_gpu=True),
    "fsdp1_offloaded": Setup("fsdp1", {"fsdp_offload_params": True}, needs_gpu=True),
    "fsdp1_4bit": Setup("fsdp1", {"fsdp_use_orig_params": False}, is_4bit=True),
    "fsdp2": Setup("fsdp2", options={"gradient_checkpointing": True}),
    "fsdp2_checkpointed": Setup("fsdp2", {"fsdp_activation_checkpointing": True}),
    "fsdp2_sharded": Setup("fsdp2", SHARDED),
    "fsdp2_offloaded": Setup("fsdp2", {"fsdp_offload_params": True}, needs_gpu=True),
    # transformers cannot resume such a run, and PEFT cannot copy a module that is sharded already.
    "at_load": Setup(None, options={"save_only_model": True}, copies_modules=False),
    "zero2": Setup("zero2"),
    "zero3": Setup("zero3", options={"gradient_checkpointing": True}),
}


def is_on_gpu():
    """The test hides the GPUs from the ranks unless it runs with --device cuda. Its own run is on the CPU."""
    return "RANK" in os.environ and torch.cuda.is_available()


def save_base(folder):
    """Its norms and weights are far from the sizes that a rank without them would assume."""
    base = tiny_model()
    for layer in base.model.layers:
        layer.input_layernorm.weight.data /= 4
    return save(base.bfloat16(), folder)


def load_base(folder, is_4bit=False, **options):
    if is_4bit:
        options["device_map"] = {"": PartialState().device if is_on_gpu() else "cpu"}
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_quant_storage=torch.bfloat16,
            bnb_4bit_compute_dtype=torch.bfloat16,
        )
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, **options)
    for module in base.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # evaluating would repack the weight, under FSDP's feet
            module.support_avx512bf16_for_cpu = False
    return base


def arguments(folder, rows_per_rank, **options):
    """Each step takes the same rows in all, and the best checkpoint is the earlier one."""
    options = {
        "bf16": True,
        "use_cpu": not is_on_gpu(),
        "gradient_checkpointing": False,
        "per_device_train_batch_size": rows_per_rank,
        "adam_epsilon": 1e-2,  # or a rounding error in a gradient near zero would change a whole step
        "save_strategy": "steps",
        "save_steps": 2,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "load_best_model_at_end": True,
        "greater_is_better": False,
        "metric_for_best_model": "step",
        **options,
    }
    return trl.SFTConfig(str(folder), **{**SHORT, **options})


class ScoreByStep(transformers.TrainerCallback):
    def on_evaluate(self, args, state, control, metrics, **_):
        metrics["eval_step"] = state.global_step


def sft_trainer(model, args, config=None):
    rows = datasets.Dataset.from_dict({"input_ids": tokens(4, 12).tolist()})
    trainer = trl.SFTTrainer(
        model,
        args,
        train_dataset=rows,
        eval_dataset=rows,
        processing_class=word_tokenizer(),
        peft_config=config,
        callbacks=[ScoreByStep],
    )
    if trainer.is_deepspeed_enabled and not since("5.0"):
        # DeepSpeed drops an empty group of parameters, which torch's scheduler then misses. LoRA has one too.
        trainer.get_decay_parameter_names = lambda model: [
            name for name, _ in model.named_parameters() if ".2." in name
        ]
    return trainer


def build_trainer(base, method, args, seed, copies_modules, **changes):
    changes |= {} if copies_modules else {"modules_to_save": None}
    torch.manual_seed(seed)
    return sft_trainer(base, args, replace(METHODS[method](), **changes))


@torch.no_grad()
def rank_logits(trainer):
    """They depend on every shard and on this rank's own step sizes."""
    model, was_training = trainer.model_wrapped, trainer.model_wrapped.training
    model.eval()
    found = model(input_ids=IDS.to(trainer.args.device), use_cache=False).logits.float().cpu()
    model.train(was_training)
    for module in model.modules():
        if isinstance(module, torch.distributed.fsdp.FSDPModule):
            module.reshard()
    return found


class Watch(transformers.TrainerCallback):
    def __init__(self, trainer):
        self.trainer, self.logits = trainer, {}
        trainer.add_callback(self)

    def on_train_begin(self, args, state, control, **_):
        self.logits[state.global_step] = rank_logits(self.trainer)

    on_save = on_train_begin


class WatchZero3(transformers.TrainerCallback):
    """The most weights that are gathered at once in a backward pass, and the layers that it reaches."""

    def __init__(self, model):
        self.model, self.most_gathered, self.reached = model, 0, set()

    def on_train_begin(self, *args, **kwargs):
        for index, layer in enumerate(self.model.get_base_model().model.layers):
            # Not a hook on the layer, since that would turn the backward cut off.
            mlp_function, backward = layer.mlp.pre_bwd_fn, layer.mlp.pre_bwd_fn.backward
            mlp_function.backward = lambda *args, index=index, backward=backward: self.count(index) or backward(*args)

    def count(self, index):
        self.reached.add(index)
        weights = (each for name, each in self.model.named_parameters() if "layers" in name and not each.requires_grad)
        self.most_gathered = max(self.most_gathered, sum(each.numel() for each in weights))


def launch_environment(setup, scratch):
    """What `accelerate launch` would set."""
    config = yaml.safe_load(
        Path(trl.__file__).with_name("accelerate_configs").joinpath(f"{setup.file}.yaml").read_text()
    )
    config.get("fsdp_config", {}).update(setup.changes)
    scratch.write_text(yaml.safe_dump({**config, "num_processes": 2, "main_process_port": 0}))
    args = _validate_launch_command(launch_command_parser().parse_args(["--config_file", str(scratch), "train.py"]))[0]
    args.deepspeed_fields_from_accelerate_config = ",".join([*config.get("deepspeed_config", ()), "mixed_precision"])
    return launch.prepare_deepspeed_cmd_env(args)[1] if args.use_deepspeed else launch.prepare_multi_gpu_env(args)


@contextlib.contextmanager
def fsdp1_on_a_cpu():
    """Takes out two refusals to send the first rank's weights. FSDP1 also counts on a move to the CPU to copy."""
    read_settings = accelerate.FullyShardedDataParallelPlugin.__post_init__

    def read_settings_anywhere(plugin):
        with mock.patch.dict(os.environ, FSDP_CPU_RAM_EFFICIENT_LOADING="false", FSDP_SYNC_MODULE_STATES="false"):
            read_settings(plugin)
        plugin.cpu_ram_efficient_loading = plugin.sync_module_states = True
        plugin.param_init_fn = lambda module: module.to_empty(device="cpu", recurse=False)

    with (
        mock.patch.object(accelerate.FullyShardedDataParallelPlugin, "__post_init__", read_settings_anywhere),
        mock.patch("torch.distributed.fsdp._init_utils._check_module_states_for_sync_module_states"),
        mock.patch("torch.distributed.fsdp._flat_param.FlatParamHandle.to_cpu", contextlib.nullcontext),
        mock.patch.object(torch.Tensor, "cpu", torch.Tensor.clone),
    ):
        yield


@contextlib.contextmanager
def launched(setup, scratch):
    AcceleratorState._reset_state(True)
    with (launched_on_gpus if is_on_gpu() else launched_on_cpus)(setup, scratch) as options:
        yield options
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()


@contextlib.contextmanager
def launched_on_gpus(setup, scratch):
    """The ranks share one. NCCL allows that between hosts, so each rank passes for a host on loopback."""
    os.environ |= {"NCCL_HOSTID": os.environ["RANK"], "NCCL_SOCKET_IFNAME": "lo", "LOCAL_RANK": "0"}
    with mock.patch.dict(os.environ, launch_environment(setup, scratch) if setup.file else {}):
        yield {}


@contextlib.contextmanager
def launched_on_cpus(setup, scratch):
    """accelerate shards only where it sees GPUs, so this gives two CPU ranks the state that two GPUs would have."""
    PartialState(cpu=True)
    if setup.file is None:
        yield {}
        return
    is_deepspeed = setup.file.startswith("zero")
    kind = accelerate.DistributedType.DEEPSPEED if is_deepspeed else accelerate.DistributedType.MULTI_GPU
    PartialState._shared_state.update(distributed_type=kind, device=torch.device("cpu"), _cpu=False)
    with (
        mock.patch.dict(os.environ, launch_environment(setup, scratch)),
        fsdp1_on_a_cpu() if setup.file == "fsdp1" else contextlib.nullcontext(),
    ):
        yield {"accelerator_config": {"use_configured_state": True}}


def run(setup, method, base_folder, folder, checkpoint=None):
    with launched(setup, base_folder.with_name(f"accelerate{os.environ['RANK']}.yaml")) as options:
        args = arguments(folder, 2, **options, **setup.options)
        at_load = {} if setup.file else {"distributed_config": transformers.distributed.DistributedConfig(fsdp_size=2)}
        base = load_base(base_folder, setup.is_4bit, **at_load)
        changes = {"gate_scale": 64, "up_step": 16, "up_taper": 2} if checkpoint and method == "v2" else {}
        trainer = build_trainer(base, method, args, int(bool(checkpoint)), setup.copies_modules, **changes)
        watch = Watch(trainer)
        zero3 = WatchZero3(trainer.model)
        if setup.file == "zero3":
            trainer.add_callback(zero3)
            # Otherwise DeepSpeed would keep all of so small a model gathered.
            limits = ("param_persistence_threshold", "max_reuse_distance", "prefetch_bucket_size")
            config = trainer.accelerator.state.deepspeed_plugin.deepspeed_config
            config["zero_optimization"].update({f"stage3_{name}": 0 for name in limits})
        trainer.train(resume_from_checkpoint=checkpoint)
        if plugin := getattr(trainer.accelerator.state, "fsdp_plugin", None):
            plugin.set_state_dict_type("FULL_STATE_DICT")  # otherwise Trainer writes no adapter
        trainer.save_model(str(folder / "best"))
        kinds = {type(each).__name__ for each in (trainer.model_wrapped, *trainer.model.parameters())}
        return {
            **watch.logits,
            "best": rank_logits(trainer),
            "kinds": kinds,
            "log": trainer.state.log_history[1],
            "zero3": (zero3.most_gathered, zero3.reached),
        }


def refusal_of_stack(setup, name, lower, folder, checkpoint):
    """Train LoRA over this saved adapter. Returns the error's text, if there is one."""
    with launched(setup, lower.with_name(f"accelerate{os.environ['RANK']}.yaml")) as options:
        args = arguments(folder, 2, **options, **setup.options)
        below = peft.PeftModel.from_pretrained(load_base(lower.with_name("base")), str(lower))
        try:
            sft_trainer(peft.get_peft_model(below, lora_config(), name), args).train(checkpoint)
        except AdapterError as error:
            return str(error)
    return None


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    root = Path(sys.argv[1])
    for name, method in (case.split(":") for case in sys.argv[2:]):
        print("running", name, method, flush=True)
        # Ranks that disagree wait for each other for ever. DeepSpeed's first run compiles for minutes.
        faulthandler.dump_traceback_later(600 if name.startswith("zero") else 120, exit=True)
        folder = root / name / method
        setup, base, checkpoint = SETUPS[name], root / "base", str(folder / "first/checkpoint-2")
        if method in STACKS:
            runs = {"first": ("lower", None), "resumed": ("lower", checkpoint), "over_another": ("other", checkpoint)}
            seen = {
                key: refusal_of_stack(setup, STACKS[method], root / lower, folder / key, at)
                for key, (lower, at) in runs.items()
            }
        else:
            seen = {"first": run(setup, method, base, folder / "first")}
            if setup.file:
                seen["resumed"] = run(setup, method, base, folder / "resumed", checkpoint)
        torch.save(seen, folder / f"rank{os.environ['RANK']}.pt")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
