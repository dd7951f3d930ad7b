# A run whose last tenth trains on a second, better mixture. See docs/recipes.md.
seed_everything: 0
model:
  model_name_or_path: HuggingFaceTB/SmolVLM-500M-Instruct
  learning_rate: 2.0e-5
  gradient_checkpointing: true
  export_dir: runs/anneal/model
data:
  registry: configs/datasets.yaml
  mixture: broad
  mixture_schedule: [{step: 900, mixture: best}]
  val_mixture: held_out_questions
  max_length: 4096
  global_batch_size: 8
  image: {max_pixels: 262144}
trainer:
  precision: bf16-mixed
  max_steps: 1000
  check_val_every_n_epoch: null
  val_check_interval: 200 # counts a rank's micro-batches, so 200 steps on 8 GPUs and 25 on one
  gradient_clip_val: 1.0
  log_every_n_steps: 1
  default_root_dir: runs/anneal
