"""Trains a next-item recommender whose item embeddings are the head's own rows.

python examples/train_recommender.py beauty.txt

The file has a line `user item` for each purchase, in order of time, with items numbered from 1.
Each user's last item is the test, and the one before it chooses the best epoch.
"""

import argparse
from collections import defaultdict

import numpy as np
import torch
from torch import nn

from mpsoftmax.torch import ShardedEmbedding, ShardedSoftmaxHead

WIDTH, HISTORY, PADDING = 64, 50, 0


class Recommender(nn.Module):
    """SASRec: a causal transformer over a user's items."""

    def __init__(self, items, **options):
        super().__init__()
        self.head = ShardedSoftmaxHead(items, WIDTH, **options)
        self.items = ShardedEmbedding(self.head, padding_idx=PADDING)
        self.places, self.dropout = nn.Embedding(HISTORY, WIDTH), nn.Dropout(0.1)
        layer = nn.TransformerEncoderLayer(WIDTH, 1, WIDTH, 0.1, batch_first=True, norm_first=True)
        self.body = nn.TransformerEncoder(layer, 2, nn.LayerNorm(WIDTH), enable_nested_tensor=False)
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, items):
        """A vector for each item that is not padding, user after user."""
        users, places = (items != PADDING).nonzero(as_tuple=True)
        x = self.items(items)[users, places] * WIDTH**0.5 + self.places(places)
        # Most histories are short, so they are joined into one sequence with a mask.
        hidden = (users[:, None] != users) | (places[:, None] < places)
        return self.body(self.dropout(x), hidden)


def padded(rows, device):
    rows = [torch.tensor(row) for row in rows]
    return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PADDING).to(device)


@torch.no_grad()
def ndcg_at_10(model, histories, place, device):
    """Of each user's item at `place`, among all items that the user has not had before it."""
    total = 0.0
    for start in range(0, len(histories), 64):
        users = histories[start : start + 64]
        recent = padded([user[:place][-HISTORY:] for user in users], device)
        vectors = model(recent)[(recent != PADDING).sum(1).cumsum(0) - 1]
        labels = torch.tensor([user[place] for user in users], device=device)
        seen = padded([[PADDING, *user[:place]] for user in users], device)
        ranks = model.head.label_rank(vectors, labels, exclude=seen)
        total += ((ranks < 10) / torch.log2(ranks + 2)).sum().item()
    return total / len(histories)


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("purchases")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--sample-rate", type=float, default=1.0)
parser.add_argument("--gradient-samples", type=int)
parser.add_argument("--seed", type=int, default=0)
arguments = parser.parse_args()

purchases, by_user = np.loadtxt(arguments.purchases, dtype=np.int64, ndmin=2), defaultdict(list)
if purchases[:, 1].min() <= PADDING:
    parser.error(f"items must be numbered from 1, and there is an item {purchases[:, 1].min()}")
for user, item in purchases.tolist():
    by_user[user].append(item)
histories = [items for items in by_user.values() if len(items) >= 3]
training = [items[:-2][-HISTORY - 1 :] for items in histories if len(items) >= 4]

torch.manual_seed(arguments.seed)
device = "cuda" if torch.cuda.is_available() else "cpu"
options = {"sample_rate": arguments.sample_rate, "gradient_samples": arguments.gradient_samples}
model = Recommender(int(purchases[:, 1].max()) + 1, **options).to(device)
optimizer, best = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True), (-1.0, 0.0, 0)
for epoch in range(1, arguments.epochs + 1):
    model.train()
    for batch in torch.randperm(len(training)).split(128):
        users = [training[number] for number in batch]
        labels = torch.tensor([item for user in users for item in user[1:]], device=device)
        model.head(model(padded([user[:-1] for user in users], device)), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    validation = ndcg_at_10(model.eval(), histories, -2, device)
    if validation > best[0]:
        best = (validation, ndcg_at_10(model, histories, -1, device), epoch)
    print(f"Epoch {epoch}: validation NDCG@10 {validation:.4f}", flush=True)
print(f"Test NDCG@10 {best[1]:.4f}, after epoch {best[2]}")
