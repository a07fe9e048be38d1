"""A small ViT and helpers, shared by test_feature_selection.py and libraries/test_special_models.py."""

import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

import harness
from tests.support import models
from tests.support.models import create_image, prepare_input

IMAGE = create_image(160, 112)
NORMALIZATION = {"mean": models.MEAN, "std": models.STD}


def load_backbone(model, **options):
    return harness.load_backbone(model, **NORMALIZATION | options)


def assert_features_close(features, expected):
    expected = expected[0].flatten(1).T if expected.ndim == 4 else expected[0]
    assert (features.flatten(0, 1) - expected).norm() < 1e-4 * expected.norm()


def prepare_square_input(side):
    return prepare_input(IMAGE.resize((side, side), Image.Resampling.BICUBIC), 16)


class FusedAttentionBlock(nn.Module):
    """An attention block whose fused projection has the query, key and value in `order`, optionally per head."""

    def __init__(self, order="qkv", is_interleaved=False, implementation="sdpa"):
        super().__init__()
        self.norm, self.qkv, self.num_heads = nn.LayerNorm(16), nn.Linear(16, 48), 2
        self.order, self.is_interleaved, self.implementation = order, is_interleaved, implementation

    def compute_qkv(self, x):
        qkv = self.qkv(self.norm(x))
        projections = (
            qkv.unflatten(2, (2, 3, 8)).unbind(3) if self.is_interleaved else qkv.unflatten(2, (3, 2, 8)).unbind(2)
        )
        return [projections[self.order.index(letter)].transpose(1, 2) for letter in "qkv"]

    def forward(self, x):
        q, k, v = self.compute_qkv(x)
        attention_output = {
            "sdpa": lambda: F.scaled_dot_product_attention(q, k, v),
            "explicit": lambda: (q @ k.mT / 3).softmax(-1) @ v,
            "keys first": lambda: (k @ q.mT / 3).softmax(dim=-2).mT @ v,
            "gate": lambda: q * k.sigmoid() + v,
        }[self.implementation]()
        return x + 0.2 * attention_output.transpose(1, 2).flatten(2)


class SelfSupervisedViT(nn.Module):
    """A DINOv2-style ViT: register tokens, block chunks padded with `nn.Identity`, and the class token as output."""

    def __init__(self, head=None, has_class_norm=False, **block_options):
        super().__init__()
        self.embed, self.prefix_tokens = nn.Conv2d(3, 16, 16, 16), nn.Parameter(torch.randn(1, 5, 16))
        chunks = [
            nn.Sequential(FusedAttentionBlock(**block_options)),
            nn.Sequential(nn.Identity(), FusedAttentionBlock(**block_options), FusedAttentionBlock(**block_options)),
        ]
        self.blocks, self.norm, self.head = nn.Sequential(*chunks), nn.LayerNorm(16), head
        self.class_norm = nn.LayerNorm(16) if has_class_norm else None

    def embed_tokens(self, pixels):
        return torch.cat([self.prefix_tokens.expand(len(pixels), -1, -1), self.embed(pixels).flatten(2).mT], 1)

    def forward_features(self, pixels):
        x = self.blocks(self.embed_tokens(pixels))
        if self.class_norm:
            prefix_tokens, patches = self.class_norm(x[:, :5]), self.norm(x[:, 5:])
        else:
            prefix_tokens, patches = self.norm(x).tensor_split([5], 1)
        return {
            "class": prefix_tokens[:, 0],
            "patches": patches,
            "registers": prefix_tokens[:, 1:],
            "prenorm": x,
            "masks": None,
        }

    def forward(self, pixels):
        features = self.forward_features(pixels)
        return self.head(features["patches"]) if self.head else features["class"]
