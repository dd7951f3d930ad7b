# Several questions about each image, which is computed once for all of them. See docs/recipes.md.
seed_everything: 0
model:
  model_name_or_path: Qwen/Qwen3-VL-2B-Instruct
  freeze: [vision]
  learning_rate: 1.0e-5
  gradient_checkpointing: true
  export_dir: runs/vqa/model
data:
  registry: configs/datasets.yaml
  mixture: questions
  val_mixture: held_out_questions # val_fraction takes rows, so it would validate on images that were trained on
  share_prefixes: true
  max_length: 4096
  global_batch_size: 8
  image: {max_pixels: 1048576}
trainer:
  precision: bf16-mixed
  max_epochs: 1
  gradient_clip_val: 1.0
  log_every_n_steps: 1
  default_root_dir: runs/vqa
