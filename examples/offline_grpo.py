"""Offline GRPO: learn from answers that were sampled and rated beforehand.

python examples/offline_grpo.py HuggingFaceTB/SmolVLM-256M-Instruct rated.jsonl
"""

import sys

import torch
from lightning import LightningModule, Trainer
from transformers import AutoModelForImageTextToText

from mm_datamodule import MultimodalDataModule, sample_log_probs, use_packed_attention


def advantages(info):
    """Return how much better each answer is than the others to its prompt, in standard deviations."""
    rewards = torch.tensor([sample.reward for sample in info.samples])
    groups = torch.tensor([sample.group for sample in info.samples])
    found = torch.zeros_like(rewards)
    for group in groups.unique():
        own = rewards[groups == group]
        if len(own) > 1:
            found[groups == group] = (own - own.mean()) / (own.std() + 1e-4)
    return found


class Grpo(LightningModule):
    """The policy gradient alone, with no clipping and no KL term. So sample new answers after a few steps."""

    def __init__(self, name):
        super().__init__()
        self.model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32, use_kernels=False).train()
        use_packed_attention(self.model)  # a row is a tree, which stock attention cannot follow

    def training_step(self, batch, batch_idx):
        info = self.trainer.datamodule.batch_info(batch_idx)
        lengths = torch.tensor([sample.label_tokens for sample in info.samples])
        factors = (advantages(info) * info.sample_weights() / lengths).to(self.device)
        # The divisor makes this the mean over the answers of the whole step, on all ranks.
        return -(factors * sample_log_probs(self.model, batch, info)).sum() / info.divisor

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-2)


def main(name, rows):
    data = MultimodalDataModule(name, mixture=rows, objective="rated", max_length=2048, global_batch_size=2)
    module = Grpo(name)
    Trainer(max_epochs=1, logger=False, enable_checkpointing=False).fit(module, datamodule=data)
    return module


if __name__ == "__main__":
    main(*sys.argv[1:])
