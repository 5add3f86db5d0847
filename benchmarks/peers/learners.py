"""torch-rechub, FuxiCTR and a plain PyTorch loop, behind one interface.

Each library keeps its own layers and its own loop over an epoch. All get their batches as slices of
tensors in memory, which is far faster than the libraries' own row-by-row loaders.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn

from benchmarks.peers import common as c


@dataclass
class Recipe:
    """The defaults are those of the reference workload."""

    model: str
    dim: int = c.DIM
    mlp: list = field(default_factory=lambda: c.MLP)
    cross_layers: int = c.CROSS_LAYERS
    batch_norm: bool = False
    """torch-rechub always has it."""
    dropout: float = 0
    penalty: float = 0
    """The loss gains half of this times the squares of all the tables' weights."""
    rate: float = 1e-3


class Learner(NamedTuple):
    model: nn.Module
    optimizer: torch.optim.Optimizer
    train: Callable
    """Takes the batches of one epoch. A batch is a dict of columns, with the label."""
    score: Callable
    """Takes one batch."""

    def predict(self, batches):
        self.model.eval()
        with torch.no_grad():
            return torch.cat([self.score(batch).ravel() for batch in batches]).numpy()


def batches_of(frame, size):
    columns = {name: torch.tensor(frame[name].values).split(size) for name in frame}
    return [dict(zip(columns, batch, strict=True)) for batch in zip(*columns.values(), strict=True)]


def rechub(recipe, sizes, numbers):
    from torch_rechub.basic.features import DenseFeature, SparseFeature
    from torch_rechub.models import ranking
    from torch_rechub.trainers import CTRTrainer

    sparse = [SparseFeature(name, size, recipe.dim) for name, size in sizes.items()]
    both = [DenseFeature(name) for name in numbers] + sparse
    mlp, layers = {"dims": recipe.mlp, "dropout": recipe.dropout}, recipe.cross_layers
    model = {
        "deepfm": lambda: ranking.DeepFM(both, sparse, mlp),
        "dcn": lambda: ranking.DCN(both, layers, mlp),
        "dcn_v2": lambda: ranking.DCNv2(both, layers, mlp, use_low_rank_mixture=False),
    }[recipe.model]()
    trainer = CTRTrainer(
        model,
        optimizer_params={"lr": recipe.rate},
        regularization_params={"embedding_l2": recipe.penalty / 2},
    )

    def train(batches):
        trainer.train_one_epoch([(batch, batch["label"]) for batch in batches])

    return Learner(model, trainer.optimizer, train, model)


def fuxictr(recipe, sizes, numbers):
    """Its wheel has the layers and the loop but not these models, so they are put together here."""
    from fuxictr.features import FeatureMap
    from fuxictr.pytorch import layers
    from fuxictr.pytorch.models import BaseModel

    feature_map = FeatureMap("log", ".")
    feature_map.labels, feature_map.num_fields = ["label"], len(sizes) + len(numbers)
    feature_map.features |= {name: {"type": "numeric", "source": ""} for name in numbers}
    for name, size in sizes.items():
        feature_map.features[name] = {"type": "categorical", "source": "", "vocab_size": size}

    class Model(BaseModel):
        def __init__(self):
            super().__init__(
                feature_map,
                embedding_regularizer=recipe.penalty,
                eval_steps=10**9,
                **{"verbose": 0, "model_root": ".", "metrics": ["AUC"]},
            )
            width = recipe.dim * len(sizes) + len(numbers)
            self.embedding = layers.FeatureEmbedding(
                feature_map, recipe.dim, required_feature_columns=list(sizes)
            )
            self.mlp = layers.MLP_Block(
                width,
                recipe.mlp,
                output_dim=1,
                dropout_rates=recipe.dropout,
                batch_norm=recipe.batch_norm,
            )
            if recipe.model == "deepfm":
                self.wide = layers.FactorizationMachine(feature_map)
            else:
                cross = layers.CrossNet if recipe.model == "dcn" else layers.CrossNetV2
                self.wide = nn.Sequential(cross(width, recipe.cross_layers), nn.Linear(width, 1))
            self.compile("adam", "binary_crossentropy", recipe.rate)
            self.reset_parameters()

        def forward(self, batch):
            x = self.get_inputs(batch)
            vectors = self.embedding({name: x[name] for name in sizes})
            joined = torch.cat([vectors.flatten(1), *(x[name][:, None] for name in numbers)], 1)
            wide = self.wide(x, vectors) if recipe.model == "deepfm" else self.wide(joined)
            return {"y_pred": self.output_activation(wide + self.mlp(joined))}

    model = Model()
    model.load_weights = lambda _: None  # `fit` would end by loading a checkpoint, and has none
    return Learner(model, model.optimizer, model.fit, lambda batch: model(batch)["y_pred"])


class PlainModel(nn.Module):
    """DeepFM or DCN-v2 as one would write them by hand, with one table for all fields."""

    def __init__(self, recipe, sizes, numbers):
        super().__init__()
        self.ids, self.numbers = list(sizes), numbers
        self.starts = torch.tensor([0, *sizes.values()]).cumsum(0)[:-1]
        self.table = nn.Embedding(sum(sizes.values()), recipe.dim)
        self.linear = nn.Embedding(sum(sizes.values()), 1)
        nn.init.normal_(self.table.weight, std=0.01)
        nn.init.zeros_(self.linear.weight)
        widths = [recipe.dim * len(sizes) + len(numbers), *recipe.mlp]
        self.mlp = nn.Sequential()
        for inputs, outputs in zip(widths, recipe.mlp, strict=False):
            norm = nn.BatchNorm1d(outputs) if recipe.batch_norm else nn.Identity()
            self.mlp.extend([nn.Linear(inputs, outputs), norm, nn.ReLU()])
            self.mlp.append(nn.Dropout(recipe.dropout))
        self.mlp.append(nn.Linear(widths[-1], 1))
        crosses = recipe.cross_layers * (recipe.model == "dcn_v2")
        self.crosses = nn.ModuleList(nn.Linear(widths[0], widths[0]) for _ in range(crosses))
        self.crossed_logit = nn.Linear(widths[0], 1)

    def forward(self, batch):
        ids = torch.stack([batch[name] for name in self.ids], 1) + self.starts
        v = self.table(ids)
        x = joined = torch.cat([v.flatten(1), *(batch[name][:, None] for name in self.numbers)], 1)
        if not self.crosses:
            pairs = 0.5 * (v.sum(1).square() - v.square().sum(1)).sum(1)
            return self.mlp(joined)[:, 0] + pairs + self.linear(ids).sum((1, 2))
        for cross in self.crosses:
            x = torch.addcmul(x, joined, cross(x))
        return (self.mlp(joined) + self.crossed_logit(x))[:, 0]


def plain(recipe, sizes, numbers):
    model = PlainModel(recipe, sizes, numbers)
    tables = [model.table.weight, model.linear.weight]
    others = [weight for weight in model.parameters() if all(weight is not t for t in tables)]
    groups = [{"params": tables, "weight_decay": recipe.penalty}, {"params": others}]
    adam = torch.optim.Adam(groups, recipe.rate, fused=True)

    def train(batches):
        model.train()
        for batch in batches:
            adam.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(model(batch), batch["label"]).backward()
            adam.step()

    return Learner(model, adam, train, model)
