"""Make examples/rollouts and examples/vae from a folder of CarRacing rollouts.

python examples/make_examples.py ROLLOUTS
"""

import json
from pathlib import Path

import numpy as np
import torch
import typer
from torch.nn.functional import binary_cross_entropy_with_logits

import pylatent
from pylatent.models.burgess import BurgessVAE

HERE = Path(__file__).parent
# Weak enough that the latent keeps the road's exact outline.
KL_WEIGHT = 0.25


def cut_episodes(rollouts: Path) -> None:
    (HERE / "rollouts").mkdir(exist_ok=True)
    for file, frames in zip(sorted(rollouts.glob("*.npz")), (160, 96), strict=False):
        with np.load(file) as episode:
            arrays = {name: episode[name][100 : 100 + frames] for name in episode}
        np.savez_compressed(HERE / "rollouts" / file.name, **arrays)


def train(frames: torch.Tensor, latent_size: int, epochs: int, batch_size: int = 32) -> BurgessVAE:
    model = BurgessVAE(latent_size).to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    steps = epochs * -(-len(frames) // batch_size)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, steps, pct_start=0.05)
    for epoch in range(epochs):
        losses = []
        for rows in torch.randperm(len(frames)).split(batch_size):
            x = pylatent.preprocess(frames.index_select(0, rows), memory_format=torch.channels_last)
            mu, logvar = model(x).values()
            z = mu + torch.randn_like(mu) * (logvar / 2).exp()
            error = binary_cross_entropy_with_logits(model.logits(z), x, reduction="sum")
            kl = (mu.square() + logvar.exp() - 1 - logvar).sum() / 2
            loss = (error + KL_WEIGHT * kl) / len(rows)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 500)
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
        print(f"epoch {epoch + 1}: loss {np.mean(losses):.1f}", flush=True)
    return model


def main(rollouts: Path, latent_size: int = 32, epochs: int = 100, seed: int = 0) -> None:
    cut_episodes(rollouts)
    torch.manual_seed(seed)
    model = train(torch.from_numpy(pylatent.open_dataset(rollouts)[:]), latent_size, epochs)
    (HERE / "vae").mkdir(exist_ok=True)
    state = {key: tensor.contiguous() for key, tensor in model.state_dict().items()}
    torch.save(state, HERE / "vae/model.pt")
    specs = {"model_type": "Burgess", "img_size": [3, 64, 64], "latent_dim": latent_size}
    specs |= {"dataset": "carracing", "epochs": epochs, "kl_weight": KL_WEIGHT, "seed": seed}
    (HERE / "vae/specs.json").write_text(json.dumps(specs, indent=2) + "\n")


if __name__ == "__main__":
    typer.run(main)
