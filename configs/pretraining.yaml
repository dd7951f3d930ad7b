# Continued pre-training on documents of any length, with and without images. See docs/recipes.md.
seed_everything: 0
model:
  model_name_or_path: HuggingFaceTB/SmolVLM-500M-Base
  learning_rate: 2.0e-5
  gradient_checkpointing: true
  export_dir: runs/pretraining/model
data:
  registry: configs/datasets.yaml
  mixture: {books: 0.8, articles: 0.2}
  weight_by: label_tokens # the shares are of the text that is trained, however long the rows are
  val_fraction: 0.1
  max_length: 4096
  global_batch_size: 8
trainer:
  precision: bf16-mixed
  max_epochs: 1
  log_every_n_steps: 1
  default_root_dir: runs/pretraining
