# Long trajectories of tool calls, in which every step is trained once. See docs/recipes.md.
seed_everything: 0
model:
  model_name_or_path: Qwen/Qwen3-1.7B
  learning_rate: 1.0e-5
  gradient_checkpointing: true
  export_dir: runs/agent/model
data:
  registry: configs/datasets.yaml
  mixture: trajectories
  val_fraction: 0.05
  overlong: window # a trajectory past max_length goes on in further samples, with its recent steps as context
  share_prefixes: true # so that the tools and the task are computed once in a pack
  max_length: 8192
  micro_batch_size: 2 # so that a pack has room for two windows
  global_batch_size: 16
trainer:
  precision: bf16-mixed
  max_epochs: 1
  log_every_n_steps: 1
  default_root_dir: runs/agent
