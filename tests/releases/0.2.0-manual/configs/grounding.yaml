# Boxes, written in the model's own convention. Needs the `lora` extra. See docs/recipes.md.
seed_everything: 0
model:
  model_name_or_path: Qwen/Qwen2.5-VL-3B-Instruct
  model_kwargs: {dtype: bfloat16} # the frozen weights; peft keeps the adapters in float32
  lora: {r: 16, lora_alpha: 32}
  learning_rate: 1.0e-4
  gradient_checkpointing: true
  export_dir: runs/grounding/adapter
data:
  registry: configs/datasets.yaml
  mixture: boxes
  val_fraction: 0.05
  max_length: 4096
  global_batch_size: 8
  image: {max_pixels: 1003520}
trainer:
  precision: bf16-mixed
  max_epochs: 1
  gradient_clip_val: 1.0
  log_every_n_steps: 1
  default_root_dir: runs/grounding
