# The second of two stages: everything learns, from what align_projector.yaml exported. See docs/recipes.md.
seed_everything: 0
model:
  model_name_or_path: runs/align_projector/model
  learning_rate: 2.0e-5
  learning_rates: {vision: 2.0e-6}
  gradient_checkpointing: true
  export_dir: runs/full_tuning/model
data:
  registry: configs/datasets.yaml
  mixture: shapes
  val_fraction: 0.05
  max_length: 4096
  global_batch_size: 8
  image: {max_pixels: 1048576}
trainer:
  precision: bf16-mixed
  max_epochs: 1
  gradient_clip_val: 1.0
  log_every_n_steps: 1
  default_root_dir: runs/full_tuning
