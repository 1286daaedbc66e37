"""timm's vision transformer with patches of 16 pixels, without its classifier."""

from collections import OrderedDict

import torch
from torch import nn

from pylatent.models.base import Latents

_PATCH, _HEAD_WIDTH = 16, 64


class Attention(nn.Module):
    """Self-attention with several heads."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = width // _HEAD_WIDTH
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        projected = self.qkv(x).unflatten(2, (3, self.heads, _HEAD_WIDTH))
        query, key, value = projected.permute(2, 0, 3, 1, 4).unbind()
        mixed = nn.functional.scaled_dot_product_attention(query, key, value)
        result: torch.Tensor = self.proj(mixed.transpose(1, 2).flatten(2))
        return result


class Block(nn.Module):
    """Attention and then a perceptron, each after a norm and beside a shortcut."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.attn = nn.LayerNorm(width, 1e-6), Attention(width)
        self.norm2 = nn.LayerNorm(width, 1e-6)
        widen, narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(OrderedDict(fc1=widen, act=nn.GELU(), fc2=narrow))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attn(self.norm1(x))
        result: torch.Tensor = x + self.mlp(self.norm2(x))
        return result


class VisionTransformer(nn.Module):
    """Its features are the class token's."""

    def __init__(self, side: int, width: int, depth: int) -> None:
        super().__init__()
        self.cls_token = nn.Parameter(torch.randn(1, 1, width) / 50)
        self.pos_embed = nn.Parameter(torch.randn(1, 1 + (side // _PATCH) ** 2, width) / 50)
        self.patch_embed = nn.Sequential(OrderedDict(proj=nn.Conv2d(3, width, _PATCH, _PATCH)))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.norm = nn.LayerNorm(width, 1e-6)

    def forward(self, x: torch.Tensor) -> Latents:
        patches = self.patch_embed(x).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.cls_token.expand(x.shape[0], -1, -1), patches], 1)
        return {"features": self.norm(self.blocks(tokens + self.pos_embed))[:, 0]}
