"""Trainer.fit with a LightningModule of your own.

python examples/draw_shapes.py runs/shapes
python examples/own_module.py HuggingFaceTB/SmolVLM-256M-Instruct runs/shapes/pictures.jsonl
"""

import sys

import torch
from lightning import LightningModule, Trainer
from transformers import AutoModelForImageTextToText

from mm_datamodule import MultimodalDataModule, PackingEfficiencyCallback, use_packed_attention


class VisionLanguageModel(LightningModule):
    def __init__(self, name):
        super().__init__()
        self.model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32, use_kernels=False).train()
        use_packed_attention(self.model)

    def training_step(self, batch):
        return self.model(**batch).loss

    def validation_step(self, batch, batch_idx):
        # Weighted by its label tokens, each batch's mean adds up to the whole set's token mean.
        labels = self.trainer.datamodule.batch_info(batch_idx).label_tokens
        self.log("val_loss", self.model(**batch).loss, batch_size=labels, sync_dist=True, prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=2e-5)


def main(name, rows):
    data = MultimodalDataModule(name, mixture=rows, val_fraction=0.02, max_length=512, image={"max_pixels": 512 * 512})
    trainer = Trainer(
        max_steps=4,
        val_check_interval=4,
        log_every_n_steps=1,
        callbacks=[PackingEfficiencyCallback()],
        enable_checkpointing=False,
        num_sanity_val_steps=0,
        default_root_dir="runs",
    )
    trainer.fit(VisionLanguageModel(name), datamodule=data)
    return trainer


if __name__ == "__main__":
    main(*sys.argv[1:])
