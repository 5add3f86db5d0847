"""Machine code that is kept on disk never outlives its source."""

import shutil
import sys

from clickrank.models import compiled
from tests.support.runs import cli

LOOP = """
from toy.models.compiled import cached_njit
from toy.pipeline.constants import STEP
add = cached_njit(lambda value: value + STEP)
print(add(1), sum(add.stats.cache_hits.values()))
"""


def test_a_change_to_another_file_compiles_a_loop_again(tmp_path):
    for folder in ("models", "pipeline"):
        (tmp_path / "toy" / folder).mkdir(parents=True)
    shutil.copy(compiled.__file__, tmp_path / "toy/models")
    (tmp_path / "loop.py").write_text(LOOP)

    def sum_and_cache_hits(step):
        (tmp_path / "toy/pipeline/constants.py").write_text(f"STEP = {step}")
        return cli("loop.py", command=[sys.executable, "-B"], cwd=tmp_path).stdout.split()

    assert list(map(sum_and_cache_hits, [1, 1, 2])) == [["2", "0"], ["2", "1"], ["3", "0"]]
