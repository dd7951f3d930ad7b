"""Manual optimization: with group_micro_batches, a batch is the list of a step's micro-batches.

python examples/draw_shapes.py runs/shapes
python examples/manual_optimization.py HuggingFaceTB/SmolLM2-135M-Instruct runs/shapes/chats.jsonl
"""

import sys

import torch
from lightning import LightningModule, Trainer
from transformers import AutoModelForCausalLM

from mm_datamodule import MultimodalDataModule


class ManualLanguageModel(LightningModule):
    def __init__(self, name):
        super().__init__()
        self.automatic_optimization = False
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_kernels=False).train()

    def training_step(self, micro_batches):
        optimizer = self.optimizers()
        for number, batch in enumerate(micro_batches, 1):
            with optimizer.toggle_model(sync_grad=number == len(micro_batches)):
                # num_items_in_batch makes these losses add up to the step's token mean: divide by nothing.
                self.manual_backward(self.model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-2)


def main(name, rows):
    data = MultimodalDataModule(name, mixture=rows, max_length=256, global_batch_size=4, group_micro_batches=True)
    module = ManualLanguageModel(name)
    Trainer(max_steps=3, logger=False, enable_checkpointing=False).fit(module, datamodule=data)
    return module


if __name__ == "__main__":
    main(*sys.argv[1:])
