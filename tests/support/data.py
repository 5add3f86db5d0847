"""Preparing logs and reading the result, without training."""

import re
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from clickrank.models.layout import Field, Layout, Table
from clickrank.pipeline.cluster import Cluster
from clickrank.pipeline.config.data import FileFormat
from clickrank.pipeline.encoding.columns import Column
from clickrank.pipeline.encoding.encoder import Encoder
from clickrank.pipeline.job import preprocess
from clickrank.pipeline.loading.collator import Collator
from clickrank.pipeline.preprocessing import id_map
from clickrank.pipeline.preprocessing.fitted import fitted_folder, slots_uri
from clickrank.pipeline.preprocessing.logs import prepare
from clickrank.pipeline.preprocessing.manifest import parts_of, prepared_folder
from clickrank.pipeline.sources.hints import Hints
from clickrank.pipeline.workspace import in_use


def manifest_of(config):
    with in_use(config), Cluster() as cluster:
        return prepare(config, cluster)


def prepared(config):
    """The prepared training file's rows, with columns named by their kind and source alone."""
    manifest = manifest_of(config)
    paths = [
        Path(prepared_folder(config), part.name) for part in parts_of(manifest.splits["train"])
    ]
    frame = pl.DataFrame(pa.concat_tables(map(pq.read_table, paths)))
    return frame.rename(lambda name: re.sub(r"_[0-9a-f]{6}(?=_weights$|$)", "", name))


def job_of(config):
    with in_use(config), Cluster() as cluster:
        return preprocess(config, cluster)


def collator_of(job, layout=None):
    fitted = job.fitted
    layout = layout or Layout(
        tables=[Table(name=name, rows=1, dim=0, linear=True) for name in fitted.tables],
        fields=[
            Field(name=f.name, table=[*fitted.tables].index(f.table), embedded=False, linear=True)
            for f in fitted.fields.ids
        ],
        labels=job.config.data.label_names,
        dense=fitted.fields.dense_widths,
        linear_numbers=[],
        deep_numbers=[],
        weighted=any(field.weighted for field in fitted.fields.ids),
    )
    slots = id_map.open_slots(slots_uri(fitted_folder(job.config), fitted.key), fitted.slots)
    return Collator(fitted, layout, slots)


def encode(kind, cells, dtype=None, semicolons=False, column=None, **written):
    """One column's encoded values, and its problems by row."""
    spec = Column(kind=kind, source="x", **(column or {}))
    encoder = Encoder(written=FileFormat(**written), columns=[spec])
    table, problems = encoder.encode(
        pl.DataFrame({"x": pl.Series(cells, dtype=dtype)}), Hints(semicolons)
    )
    return table[spec.name].to_pylist(), problems
