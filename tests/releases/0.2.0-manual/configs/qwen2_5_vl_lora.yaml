# LoRA on Qwen2.5-VL, on 8 GPUs. Needs the `lora` extra. Point registry and mixture at your own data.
seed_everything: 0
model:
  model_name_or_path: Qwen/Qwen2.5-VL-7B-Instruct
  model_kwargs: {dtype: bfloat16} # the frozen weights; peft keeps the adapters in float32
  lora: {r: 16, lora_alpha: 32}
  learning_rate: 1.0e-4
  gradient_checkpointing: true
  export_dir: runs/lora/adapter
data:
  registry: configs/datasets.yaml
  mixture: shapes
  val_fraction: 0.05
  max_length: 8192
  global_batch_size: 16
  balance_window: 8
  image: {max_pixels: 1003520}
  video: {fps: 2, max_frames: 64, max_pixels: 200704}
trainer:
  devices: 8
  strategy: ddp
  precision: bf16-mixed
  max_epochs: 1
  gradient_clip_val: 1.0
  log_every_n_steps: 1
  default_root_dir: runs/lora
