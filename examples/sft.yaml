# From the repository's root: trl-gqa-adapter run trl sft --config examples/sft.yaml
gqa_adapter: llama_adapter_v2
learning_rate: 1.0e-3

model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: examples/data/chats
output_dir: outputs/chat
per_device_train_batch_size: 4
num_train_epochs: 2
logging_steps: 5
report_to: none

# So that it runs anywhere. Delete these three lines to train on a GPU.
use_cpu: true
bf16: false
gradient_checkpointing: false
