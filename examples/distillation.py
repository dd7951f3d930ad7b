"""Distillation: a student learns a teacher's distribution at each label. Both must take the same tokens and media.

python examples/distillation.py HuggingFaceTB/SmolVLM-256M-Instruct HuggingFaceTB/SmolVLM-500M-Instruct rows.jsonl
"""

import sys

import torch
from lightning import LightningModule, Trainer
from torch.nn.functional import kl_div
from transformers import AutoModelForImageTextToText

from mm_datamodule import MultimodalDataModule, use_packed_attention


def load(name):
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32, use_kernels=False)
    use_packed_attention(model)
    return model


class Distillation(LightningModule):
    def __init__(self, student, teacher):
        super().__init__()
        self.student, self.teacher = load(student).train(), load(teacher).requires_grad_(False)

    def training_step(self, batch):
        arguments = {name: value for name, value in batch.items() if name not in ("labels", "shift_labels")}
        student, teacher = (model(**arguments).logits.log_softmax(-1) for model in (self.student, self.teacher))
        divergences = kl_div(student, teacher, reduction="none", log_target=True).sum(-1)
        is_label = batch["shift_labels"] != -100  # a batch of fillers has one logit, and no label
        # This is the mean over the labels of the whole step, on all ranks.
        return (divergences * is_label).sum() / batch["num_items_in_batch"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.student.parameters(), lr=1e-2)


def main(student, teacher, rows):
    # Neither model computes logits where there is no label, and both compute an image once for all its questions.
    options = {"label_logits_only": True, "share_prefixes": True}
    data = MultimodalDataModule(student, mixture=rows, max_length=2048, global_batch_size=2, **options)
    module = Distillation(student, teacher)
    Trainer(max_epochs=1, logger=False, enable_checkpointing=False).fit(module, datamodule=data)
    return module


if __name__ == "__main__":
    main(*sys.argv[1:])
