"""DPO in a LightningModule of your own. PreferenceTuner does the same without holding a second model.

python examples/own_dpo.py HuggingFaceTB/SmolVLM-256M-Instruct pairs.jsonl
"""

import sys

import torch
from lightning import LightningModule, Trainer
from torch.nn.functional import logsigmoid
from transformers import AutoModelForImageTextToText

from mm_datamodule import MultimodalDataModule, sample_log_probs, use_packed_attention

BETA = 0.1


def load(name):
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32, use_kernels=False)
    use_packed_attention(model)  # a pair is a tree, which stock attention cannot follow
    return model


class Dpo(LightningModule):
    def __init__(self, name):
        super().__init__()
        self.model, self.reference = load(name).train(), load(name).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        info = self.trainer.datamodule.batch_info(batch_idx)
        gains = sample_log_probs(self.model, batch, info) - sample_log_probs(self.reference, batch, info)
        chosen, rejected = gains[0::2], gains[1::2]
        # The divisor makes this the mean over the pairs of the whole step, on all ranks.
        return -logsigmoid(BETA * (chosen - rejected)).sum() / info.divisor

    def configure_optimizers(self):
        return torch.optim.SGD(self.model.parameters(), lr=1e-3)


def main(name, rows):
    data = MultimodalDataModule(name, mixture=rows, objective="preference", max_length=2048, global_batch_size=2)
    module = Dpo(name)
    Trainer(max_steps=3, logger=False, enable_checkpointing=False).fit(module, datamodule=data)
    return module


if __name__ == "__main__":
    main(*sys.argv[1:])
