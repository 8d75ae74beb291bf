# accelerate launch --config_file examples/fsdp2.yaml --num_processes GPUS train.py
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: bf16
num_machines: 1
num_processes: 2
machine_rank: 0
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_cpu_ram_efficient_loading: false
  fsdp_offload_params: false
  # Trainer.save_model() writes no adapter with a sharded state dict.
  fsdp_state_dict_type: FULL_STATE_DICT
