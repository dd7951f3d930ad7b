# Conversations in which every answer is trained with its reasoning. See docs/recipes.md.
seed_everything: 0
model:
  model_name_or_path: Qwen/Qwen3-1.7B
  learning_rate: 1.0e-5
  gradient_checkpointing: true
  export_dir: runs/reasoning/model
data:
  registry: configs/datasets.yaml
  mixture: reasoning
  val_fraction: 0.05
  train_on: each_answer # the template drops the reasoning of all answers but the last
  share_prefixes: true # so that the history is not computed again for each answer
  overlong: drop # reasoning that is cut short never reaches its answer
  max_length: 8192
  global_batch_size: 8
trainer:
  precision: bf16-mixed
  max_epochs: 1
  gradient_clip_val: 1.0
  log_every_n_steps: 1
  default_root_dir: runs/reasoning
