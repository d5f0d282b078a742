"""Trunks as a PyTorch user would write them."""

import torch
from torch import nn


class Network(nn.Module):
    """With the habits that trip a trainer: a lazy layer, `view`, dropout and an unused layer."""

    def __init__(self, embedding_size):
        super().__init__()
        self.register_buffer("order", torch.tensor([2, 1, 0]))
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.PReLU(4))
        self.fc = nn.Sequential(nn.Dropout(0.2), nn.LazyLinear(embedding_size))
        self.unused = nn.Linear(2, 2)

    def forward(self, x):
        x = self.body((x[:, self.order] - 0.1) * self.gain)
        return self.fc(x.view(x.shape[0], -1))


def linear(embedding_size):
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(embedding_size))


def too_wide(embedding_size):
    return linear(embedding_size + 1)


def for_large_images(embedding_size):
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 224 * 224, embedding_size))


def forgets_to_return(embedding_size):
    linear(embedding_size)
