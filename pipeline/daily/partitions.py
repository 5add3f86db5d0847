"""The days in `data.train`, and which of them are complete."""

import re
import time
from typing import NamedTuple

from clickrank.pipeline import storage
from clickrank.pipeline.config import Config
from clickrank.pipeline.data.raw.files import RawFile, find_files, fixed_root, natural_order

SUCCESS = "_SUCCESS"


class Partition(NamedTuple):
    name: str
    files: list[RawFile]
    complete: bool

    @property
    def folder_name(self) -> str:
        return (
            f"{re.sub(r'[^A-Za-z0-9=_.-]', '_', self.name)[-80:]}-{storage.digest(self.name)[:6]}"
        )

    @property
    def signature(self) -> str:
        return storage.digest([(storage.name_of(f.uri), f.size, f.modified_ns) for f in self.files])


def find_partitions(config: Config) -> list[Partition]:
    """In order of name. A partition is the folder with the marker, else a file's own folder.

    A file that lies directly in the folder that was searched is a partition by itself.
    """
    sources, delay = config.data.train, config.daily.delay_minutes
    grouped: dict[str, list[RawFile]] = {}
    marked = set()
    for source in sources:
        root = fixed_root(source)
        if len(sources) > 1 or storage.find(source):
            root = root.rpartition("/")[0]
        entries = storage.list_files(fixed_root(source))
        markers = {
            e.uri[: -len(SUCCESS) - 1]: e for e in entries if storage.name_of(e.uri) == SUCCESS
        }
        for file in find_files([source], "data.train", skip=config.output):
            steps = file.uri[len(root) + 1 :].split("/")
            folders = ["/".join(steps[:depth]) for depth in range(1, len(steps))]
            done = next((f for f in folders if storage.join(root, f) in markers), None)
            name = done or (folders or steps)[-1]
            grouped.setdefault(name, []).append(file)
            if done or (root in markers and markers[root].modified_ns >= file.modified_ns):
                marked.add(file.uri)

    def is_done(file: RawFile) -> bool:
        age_minutes = (time.time_ns() - file.modified_ns) / 60e9
        return file.uri in marked or (delay is not None and age_minutes >= delay)

    names = sorted(grouped, key=natural_order)
    return [Partition(name, grouped[name], all(map(is_done, grouped[name]))) for name in names]
