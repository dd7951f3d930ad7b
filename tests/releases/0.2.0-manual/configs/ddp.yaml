# DDP on all of a node's GPUs. For several nodes, add --trainer.num_nodes.
seed_everything: 0
model:
  model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
  learning_rate: 2.0e-5
  export_dir: runs/ddp/model
data:
  registry: configs/datasets.yaml
  mixture: shapes
  val_fraction: 0.05
  max_length: 4096
  global_batch_size: 8 # packs a step, on any number of GPUs that divides it
  image: {max_pixels: 1048576}
trainer:
  strategy: ddp
  precision: bf16-mixed
  max_epochs: 1
  gradient_clip_val: 1.0
  log_every_n_steps: 1
  default_root_dir: runs/ddp
