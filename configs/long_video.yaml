# Videos of up to 60,000 tokens, each micro-batch split between two GPUs. See docs/recipes.md.
seed_everything: 0
model:
  model_name_or_path: Qwen/Qwen3-VL-8B-Instruct
  freeze: [vision]
  learning_rate: 1.0e-5
  gradient_checkpointing: true
  export_dir: runs/long_video/model
data:
  registry: configs/datasets.yaml
  mixture: films
  max_length: 65536
  video: {fps: 2, max_frames: 1024, max_tokens: 60000}
  context_parallel: 2
  global_batch_size: 4
trainer:
  devices: 8
  strategy:
    class_path: lightning.pytorch.strategies.ModelParallelStrategy
    init_args: {data_parallel_size: 8, tensor_parallel_size: 1} # the weights are sharded over all GPUs
  precision: bf16-mixed
  max_epochs: 1
  log_every_n_steps: 1
  default_root_dir: runs/long_video
