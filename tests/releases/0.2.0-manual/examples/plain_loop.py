"""The DataModule's loader in a plain PyTorch loop, with no Trainer.

python examples/draw_shapes.py runs/shapes
python examples/plain_loop.py HuggingFaceTB/SmolLM2-135M-Instruct runs/shapes/chats.jsonl
"""

import sys

import torch
from transformers import AutoModelForCausalLM

from mm_datamodule import MultimodalDataModule, use_packed_attention


def main(name, rows):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    use_packed_attention(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    loader = MultimodalDataModule(name, mixture=rows, max_length=512).train_dataloader()
    means = []
    for epoch in range(2):  # each pass is the next epoch
        losses = []
        for batch in loader:
            loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        means.append(sum(losses) / len(losses))
        print(f"Epoch {epoch}: loss {means[-1]:.3f}")
    return means


if __name__ == "__main__":
    main(*sys.argv[1:])
