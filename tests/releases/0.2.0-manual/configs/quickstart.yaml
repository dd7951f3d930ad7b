# Fine-tunes SmolVLM on five questions about each drawn shape, on a laptop's CPU: `make demo`.
seed_everything: 0
model:
  model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
  learning_rate: 1.0e-4
  warmup_fraction: 0.1
  freeze: [vision]
  export_dir: runs/quickstart/model
data:
  registry: configs/datasets.yaml
  mixture: questions
  val_mixture: held_out_questions # about other pictures
  share_prefixes: true # a picture is computed once for all its questions
  max_length: 336 # three pictures with their questions
  num_workers: 0
  # One 256-pixel tile an image, where SmolVLM's own settings give up to 17 of 512 pixels.
  processor_kwargs:
    size: {longest_edge: 256}
    max_image_size: {longest_edge: 256}
    do_image_splitting: false
    image_seq_len: 16
trainer:
  max_epochs: 1
  max_steps: 20
  val_check_interval: 10
  num_sanity_val_steps: -1 # a whole validation before the first step
  log_every_n_steps: 1
  enable_checkpointing: false
  default_root_dir: runs/quickstart
