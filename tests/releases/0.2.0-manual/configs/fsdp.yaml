# FSDP2 on 8 GPUs. FineTuner shards the model layer by layer; `strategy: fsdp` gives the older FSDP instead.
seed_everything: 0
model:
  model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
  learning_rate: 2.0e-5
  gradient_checkpointing: true
  export_dir: runs/fsdp/model
data:
  registry: configs/datasets.yaml
  mixture: shapes
  val_fraction: 0.05
  max_length: 4096
  global_batch_size: 8
  image: {max_pixels: 1048576}
trainer:
  devices: 8
  strategy:
    class_path: lightning.pytorch.strategies.ModelParallelStrategy
    init_args: {data_parallel_size: 8, tensor_parallel_size: 1}
  precision: bf16-mixed
  max_epochs: 1
  log_every_n_steps: 1
  default_root_dir: runs/fsdp
