"""The small model and the invented data that the training examples share."""

import hashlib

import torch
from torch import nn
from torch.utils.data import TensorDataset


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 1)
    )


def make_data():
    inputs = torch.randn(96, 8, generator=torch.Generator().manual_seed(0))
    return TensorDataset(inputs, inputs.sum(dim=1, keepdim=True).sin())


def fingerprint(model):
    """The same only if every bit of every weight is."""
    weights = (tensor.cpu().numpy().tobytes() for tensor in model.state_dict().values())
    return hashlib.sha256(b"".join(weights)).hexdigest()[:16]
