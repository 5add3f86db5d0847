"""DeepCTR-Torch, torch-rechub and FuxiCTR, each through its own training loop.

libraries LIBRARY MODEL steps ENCODED.npz
libraries LIBRARY MODEL race TRAIN.tsv VALID.tsv TARGET_AUC SECONDS
libraries deepctr deepfm score ENCODED.npz
libraries fuxictr - prepare TRAIN.tsv
"""

import os
import sys
import tempfile
import time
from contextlib import suppress
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks.peers import common as c

EPOCHS = 3


def deepctr_model(name, sizes):
    with patch("threading.Thread.start"):  # importing it would ask PyPI for its latest version
        from deepctr_torch import models
        from deepctr_torch.inputs import DenseFeat, SparseFeat

    columns = [SparseFeat(n, int(size), c.DIM) for n, size in zip(c.IDS, sizes, strict=True)]
    columns += [DenseFeat(n, 1) for n in c.NUMBERS]
    crossed = {"cross_num": c.CROSS_LAYERS}
    kind, options = {
        "deepfm": (models.DeepFM, {}),
        "dcn": (models.DCN, crossed),
        "dcn_v2": (models.DCN, crossed | {"cross_parameterization": "matrix"}),
        "mixture": (models.DCNMix, crossed | {"low_rank": c.RANK, "num_experts": c.EXPERTS}),
    }[name]
    model = kind(columns, columns, dnn_hidden_units=c.MLP, **options)
    model.compile("adam", "binary_crossentropy")
    return model


def inputs_of(frame):
    return {name: frame[name] for name in c.IDS + c.NUMBERS}


def deepctr(name, train, test, sizes):
    model = deepctr_model(name, sizes)

    def fit():
        model.fit(inputs_of(train), train[["label"]].values, c.BATCH, EPOCHS, verbose=0)

    return model, fit, lambda: model.predict(inputs_of(test), c.BATCH)


def rechub(name, train, test, sizes):
    from torch_rechub.basic.features import DenseFeature, SparseFeature
    from torch_rechub.models import ranking
    from torch_rechub.trainers import CTRTrainer

    sparse = [SparseFeature(n, int(size), c.DIM) for n, size in zip(c.IDS, sizes, strict=True)]
    both, mlp = [DenseFeature(n) for n in c.NUMBERS] + sparse, {"dims": c.MLP}
    model = {
        "deepfm": lambda: ranking.DeepFM(both, sparse, mlp),
        "dcn": lambda: ranking.DCN(both, c.CROSS_LAYERS, mlp),
        "dcn_v2": lambda: ranking.DCNv2(both, c.CROSS_LAYERS, mlp, use_low_rank_mixture=False),
    }[name]()
    trainer = CTRTrainer(model)

    def batches(frame):
        """Slices in memory, which is far faster than its own row-by-row loader."""
        columns = {n: torch.tensor(frame[n].values).split(c.BATCH) for n in c.COLUMNS}
        return [
            ({n: columns[n][i] for n in c.COLUMNS[1:]}, y) for i, y in enumerate(columns["label"])
        ]

    def fit():
        held = batches(train)
        for _ in range(EPOCHS):
            trainer.train_one_epoch(held)

    return model, fit, lambda: torch.cat([model(x) for x, _ in batches(test)])


def fuxictr_model(name, feature_map):
    """Its wheel has the layers and the loop but not these models, so they are put together here."""
    from fuxictr.pytorch import layers
    from fuxictr.pytorch.models import BaseModel

    class Model(BaseModel):
        def __init__(self):
            super().__init__(
                feature_map, verbose=0, model_root=".", metrics=["AUC"], eval_steps=10**9
            )
            width = c.DIM * len(c.IDS) + len(c.NUMBERS)
            self.embedding = layers.FeatureEmbedding(
                feature_map, c.DIM, required_feature_columns=c.IDS
            )
            self.mlp = layers.MLP_Block(width, c.MLP, output_dim=1)
            if name == "deepfm":
                self.wide = layers.FactorizationMachine(feature_map)
            else:
                cross = (layers.CrossNet if name == "dcn" else layers.CrossNetV2)(
                    width, c.CROSS_LAYERS
                )
                self.wide = torch.nn.Sequential(cross, torch.nn.Linear(width, 1))
            self.compile("adam", "binary_crossentropy", 1e-3)
            self.reset_parameters()

        def forward(self, batch):
            x = self.get_inputs(batch)
            vectors = self.embedding({n: x[n] for n in c.IDS})
            joined = torch.cat(
                [vectors.flatten(1), *(x[n].float().view(-1, 1) for n in c.NUMBERS)], 1
            )
            wide = self.wide(x, vectors) if name == "deepfm" else self.wide(joined)
            return {"y_pred": self.output_activation(wide + self.mlp(joined))}

    return Model()


def fuxictr(name, train, test, sizes):
    from fuxictr.features import FeatureMap

    feature_map = FeatureMap("log", ".")
    feature_map.labels, feature_map.num_fields = ["label"], len(c.COLUMNS) - 1
    feature_map.features |= {n: {"type": "numeric", "source": ""} for n in c.NUMBERS}
    for n, size in zip(c.IDS, sizes, strict=True):
        feature_map.features[n] = {"type": "categorical", "source": "", "vocab_size": int(size)}
    model = fuxictr_model(name, feature_map)

    def batches(frame):
        columns = {n: torch.tensor(frame[n].values).split(c.BATCH) for n in c.COLUMNS}
        return [{n: columns[n][i] for n in c.COLUMNS} for i in range(len(columns["label"]))]

    return model, lambda: model.fit(batches(train), EPOCHS), lambda: model.predict(batches(test))


def fuxictr_prepare(path):
    from fuxictr.preprocess import FeatureProcessor, build_dataset

    columns = [
        {"name": c.NUMBERS, "active": True, "dtype": "float", "type": "numeric", "fill_na": 0}
    ]
    columns += [
        {"name": c.IDS, "active": True, "dtype": "str", "type": "categorical", "fill_na": ""}
    ]
    processor = FeatureProcessor(columns, {"name": "label", "dtype": "float"}, "log", ".")
    build_dataset(processor, path, data_format="csv", min_categr_count=c.MIN_COUNT, sep="\t")


def from_arrays(path):
    arrays = np.load(path)
    frames = [
        pd.DataFrame(
            {"label": arrays[f"{split}_labels"]}
            | dict(zip(c.NUMBERS, arrays[f"{split}_numbers"].T, strict=True))
            | dict(zip(c.IDS, arrays[f"{split}_ids"].T, strict=True))
        )
        for split in ("train", "test")
    ]
    return *frames, arrays["sizes"]


def from_logs(*paths):
    """With pandas, as their tutorials do, but with an id threshold, which makes them faster."""
    types = dict.fromkeys(c.COLUMNS, "float32") | dict.fromkeys(c.IDS, "category")
    frames, sizes = [pd.read_csv(p, sep="\t", names=c.COLUMNS, dtype=types) for p in paths], []
    for name in c.IDS:
        counts = frames[0][name].value_counts()
        kept = counts.index[counts >= c.MIN_COUNT].astype(str)
        sizes.append(len(kept) + 1)
        for frame in frames:
            frame[name] = frame[name].cat.set_categories(kept).cat.codes.astype("int32") + 1
    for frame in frames:
        frame[c.NUMBERS] = (np.log1p(frame[c.NUMBERS].fillna(0).clip(0)) - 2.5) / 2.5
    return *frames, sizes


def score(path):
    train, _, sizes = from_arrays(path)
    model, rows, times = deepctr_model("deepfm", sizes).eval(), 1_000_000, []
    started = time.perf_counter()
    model.predict(inputs_of(train[:rows]), c.BATCH)
    rate = rows / (time.perf_counter() - started)
    candidates = torch.tensor(train[:500][list(model.feature_index)].values).float()
    for _ in range(300):
        started = time.perf_counter()
        with torch.no_grad():
            model(candidates)
        times.append(time.perf_counter() - started)
    c.report(rate=rate, times=times[20:])


def main(library, name, mode, *arguments):
    if mode in ("score", "prepare"):
        return {"score": score, "prepare": fuxictr_prepare}[mode](*arguments)
    if mode == "steps":
        train, test, sizes = from_arrays(*arguments)
        watch = c.Clock(len(train))
    else:
        watch = c.Race(*map(float, arguments[2:]))
        train, test, sizes = from_logs(*arguments[:2])
    model, fit, predict = globals()[library](name, train, test, sizes)

    def validate():
        with torch.no_grad():
            model.eval()
            auc = roc_auc_score(test["label"], np.asarray(predict()).ravel())
        model.train()
        return auc

    watch.validate = validate
    register_optimizer_step_post_hook(watch)
    with suppress(c.Done):
        fit()
    watch.report(validate() if mode == "steps" else None)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main(*sys.argv[1:])
