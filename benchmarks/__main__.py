"""python -m benchmarks [NAME ...]: measures, and rewrites the tables in docs/benchmarks.md."""

import sys

from benchmarks import (
    accuracy,
    commands,
    counters,
    counting,
    daily,
    data,
    defaults,
    from_text,
    labels,
    latency,
    overload,
    race,
    remote,
    savings,
    scale,
    scoring,
    shapes,
    shortcuts,
    training,
    unattended,
)

ALL = {
    function.__name__: function
    for function in (
        *(training.deep, training.shallow, from_text.from_text),
        *(training.precision, race.race, shortcuts.shortcuts),
        *(
            data.preprocessing,
            data.formats,
            data.small_files,
            data.reader,
            scoring.scoring,
            latency.latency,
        ),
        overload.overload,
        *(remote.remote_reader, remote.busy_loop, remote.large_bundle, savings.savings),
        *(commands.commands, shapes.shapes, scale.many_ids, scale.huge_tables),
        *(defaults.defaults, accuracy.frappe, accuracy.movielens, daily.replay),
        *(unattended.changes, unattended.side_tables),
        *(labels.census, labels.kuairand),
        *(counters.news, counters.feed, counters.attention, counting.counting, counting.events),
    )
}

if unknown := set(sys.argv[1:]) - set(ALL):
    sys.exit(f"Unknown: {', '.join(unknown)}. Choose from: {', '.join(ALL)}")
for name in sys.argv[1:] or ALL:
    print(f"\n== {name}", flush=True)
    ALL[name]()
