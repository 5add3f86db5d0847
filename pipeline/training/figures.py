"""Measures the training log and the held-out scores, for a bundle to carry to its server."""

from clickrank.pipeline import progress, workspace
from clickrank.pipeline.config import Config
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.evaluation import scores
from clickrank.pipeline.features import counted
from clickrank.pipeline.preprocessing import id_map
from clickrank.pipeline.preprocessing.fitted import Fitted, fitted_folder, slots_uri
from clickrank.pipeline.preprocessing.manifest import parts_of, prepared_folder
from clickrank.pipeline.preprocessing.split import Segment, blocks_of, read_blocks
from clickrank.pipeline.serving.lookups import IdFinder, RowBags
from clickrank.pipeline.serving.skew import ScoreCounts, Tally, TrainingFigures
from clickrank.pipeline.serving.stacked import Stacking
from clickrank.pipeline.sources.chunks import spread

SAMPLED_BLOCKS, SAMPLED_SCORE_FILES = 32, 4


def training_figures(config: Config, fitted: Fitted, index: scores.ScoreIndex) -> TrainingFigures:
    """A model can be served without these, so an export goes on if their files are gone."""
    figures = TrainingFigures()
    try:
        figures.scores = _scores(config, index)
        tally = _features(config, fitted)
        figures.missing, figures.unknown = dict(tally.missing), dict(tally.unknown)
    except UserError as error:
        progress.say(f"Warning: /metrics will lack some of training's figures. {error}")
    return figures


def _scores(config: Config, index: scores.ScoreIndex) -> dict[str, ScoreCounts]:
    """A model is surer of the rows that it was fitted on than it will be of any request."""
    files = [file for split in index.splits.values() for file in split.files]
    found: dict[str, ScoreCounts] = {}
    for table in scores.read(config.output, spread(files, SAMPLED_SCORE_FILES)):
        for label, stored in zip(config.data.label_names, index.labels, strict=True):
            link = index.links[stored]
            counts = ScoreCounts.of(link, link.predictions(index.rows(table, stored).logits))
            if found.setdefault(label, counts) is not counts:
                found[label].add(counts)
    return found


def _features(config: Config, fitted: Fitted) -> Tally:
    """Counts blocks that are spread over `data.train`, before any downsampling."""
    tally = Tally(fitted)
    if (manifest := workspace.trained_on(config.output)) is None:
        return tally
    segment = Segment(parts=parts_of(manifest.splits["train"]))
    segment = counted.with_counted(segment, manifest.counted) if manifest.counted else segment
    blocks = blocks_of(prepared_folder(config), [segment])
    slots = id_map.fetch_slots(slots_uri(fitted_folder(config), fitted.key), fitted.slots)
    finder = IdFinder(fitted, slots, stacking := Stacking(fitted.fields))
    for table in read_blocks(spread(blocks, SAMPLED_BLOCKS), fitted.fields.columns):
        tally.add_rows(bags := RowBags(finder, stacking.of(table)))
        for field in finder.others:
            for _ in tally.counting(field, bags.look_up(field)[0]):
                pass
    return tally
