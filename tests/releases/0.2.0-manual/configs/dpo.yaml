# DPO on pairs of answers about an image. Needs the `lora` extra. See docs/recipes.md.
seed_everything: 0
model:
  class_path: mm_datamodule.PreferenceTuner
  init_args:
    model_name_or_path: Qwen/Qwen2.5-VL-3B-Instruct
    model_kwargs: {dtype: bfloat16} # the frozen weights; peft keeps the adapters in float32
    lora: {r: 16, lora_alpha: 32}
    loss: dpo
    beta: 0.1
    learning_rate: 5.0e-6
    gradient_checkpointing: true
    export_dir: runs/dpo/adapter
data:
  registry: configs/datasets.yaml
  mixture: pairs
  objective: preference
  val_fraction: 0.05
  max_length: 4096
  global_batch_size: 8
  image: {max_pixels: 1003520}
trainer:
  precision: bf16-mixed
  max_epochs: 1
  gradient_clip_val: 1.0
  log_every_n_steps: 1
  default_root_dir: runs/dpo
