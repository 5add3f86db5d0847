from rich.filesize import decimal

from clickrank.jobs.display import print_table
from clickrank.pipeline.cluster import Cluster
from clickrank.pipeline.config import load_config
from clickrank.pipeline.config.features import MAX_TABLE_ROWS
from clickrank.pipeline.errors import UserError, suggestion
from clickrank.pipeline.job import preprocess
from clickrank.pipeline.workspace import in_use


def main(
    path: str,
    overrides: list[str],
    nodes: int,
    gpus_per_node: int,
    gpu_gb: float,
    host_gb: float,
    sizes: list[str],
) -> None:
    config = load_config(path, overrides)
    with in_use(config), Cluster() as cluster:
        job = preprocess(config, cluster, gpus=nodes * gpus_per_node)
    from clickrank.pipeline.training import builder, planning
    from clickrank.pipeline.training.hardware import RankHardware

    layout = builder.build_layout(job.config, job.fitted, job.splits.train.impressions)
    tables = {table.name: table for table in layout.tables}
    for name, _, rows in (size.rpartition("=") for size in sizes):
        if name not in tables or not rows.isdigit() or not 0 < int(rows) <= MAX_TABLE_ROWS:
            wanted = f"a table's name, `=`, and up to {MAX_TABLE_ROWS:,} rows"
            raise UserError(f"--ids takes {wanted}.{suggestion(name, tables)}")
        tables[name].rows = int(rows)
    ranks = [
        RankHardware(str(node), int(host_gb * 1e9), gpu, int(gpu_gb * 1e9))
        for node in range(nodes)
        for gpu in range(gpus_per_node)
    ]
    plan = planning.forecast(job.config, layout, ranks)
    print(f"{nodes} x {gpus_per_node} GPUs of {gpu_gb:g} GB, batch {job.config.train.batch_size:,}")
    print_table(
        ["table", "placement", "rows", "width", "with optimizer", "traffic a step"],
        ([*table[:4], decimal(table.stored), decimal(table.traffic)] for table in plan.tables),
        text_columns=2,
    )
    print()
    memory = enumerate(zip(plan.device_bytes, plan.host_bytes, strict=True))
    print_table(
        ["rank", "GPU memory", "host memory"], ([str(r), *map(decimal, m)] for r, m in memory)
    )
    sent = sum(table.traffic for table in plan.tables)
    each = (sent + plan.network_traffic) // (nodes * gpus_per_node)
    print(
        f"\nTraffic a step: {decimal(sent)} for tables and {decimal(plan.network_traffic)} for the "
        f"head, or {decimal(each)} a rank. These are estimates."
    )
