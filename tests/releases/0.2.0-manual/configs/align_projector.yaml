# The first of two stages: only the projector learns, from captions. See docs/recipes.md.
seed_everything: 0
model:
  model_name_or_path: HuggingFaceTB/SmolVLM-500M-Instruct
  freeze: [vision, language]
  learning_rate: 1.0e-4 # a projector that starts from random weights takes about 1.0e-3
  export_dir: runs/align_projector/model
data:
  registry: configs/datasets.yaml
  mixture: captions
  val_fraction: 0.05
  max_length: 4096
  global_batch_size: 8 # packs a step, on any number of GPUs that divides it
  image: {max_pixels: 262144}
trainer:
  precision: bf16-mixed
  max_epochs: 1
  gradient_clip_val: 1.0
  log_every_n_steps: 1
  default_root_dir: runs/align_projector
