"""Raw TSV to encoded files, by other means: preprocessors NAME LOG.tsv FOLDER"""

import sys

from benchmarks.peers import common as c


def encode(rows):
    import polars as pl
    import polars_hash

    hashes = [polars_hash.col(n).fill_null("").pipe(lambda e: e.nchash.xxh3_64()) for n in c.IDS]
    return rows.select("label", pl.col(c.NUMBERS).cast(pl.Float32), *hashes)


def polars_floor(log, folder):
    import polars as pl

    types = dict.fromkeys(["label", *c.NUMBERS], pl.Int64) | dict.fromkeys(c.IDS, pl.String)
    rows = pl.scan_csv(log, has_header=False, separator="\t", schema=types)
    encode(rows).sink_parquet(f"{folder}/rows.parquet")


def ray_data(log, folder, **read_options):
    from clickrank.pipeline.cluster import connected

    with connected() as ray:
        import polars as pl
        import pyarrow as pa
        from pyarrow import csv

        types = dict.fromkeys(["label", *c.NUMBERS], pa.int64()) | dict.fromkeys(c.IDS, pa.string())
        rows = ray.data.read_csv(
            log,
            read_options=csv.ReadOptions(column_names=c.COLUMNS, **read_options),
            parse_options=csv.ParseOptions(delimiter="\t"),
            convert_options=csv.ConvertOptions(column_types=types),
        )
        rows = rows.map_batches(
            lambda t: encode(pl.from_arrow(t)).to_arrow(), batch_format="pyarrow"
        )
        rows.write_parquet(folder)


def ray_data_tuned(log, folder):
    ray_data(log, folder, block_size=16 << 20)


def torchrec_npy(log, folder):
    from torchrec.datasets.criteo import BinaryCriteoUtils

    BinaryCriteoUtils.tsv_to_npys(
        log, *(f"{folder}/{n}.npy" for n in ("dense", "sparse", "labels"))
    )


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
