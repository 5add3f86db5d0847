"""Ranks, sharding, optimizers and the training loop."""

import logging
import os
import warnings

# Read when torch is imported. By default OpenMP's idle threads spin for milliseconds, which
# starves the thread that they wait for whenever the reader or another program wants a core.
os.environ.setdefault("GOMP_SPINCOUNT", "3000")
# Huge pages for large tensors: table lookups are bound by TLB misses.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

# Warnings that TorchRec gives on every run, and that no user can act on.
warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is deprecated", FutureWarning)
warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated", FutureWarning)
for _logger, _words in {
    "torchrec.distributed.planner.types": "TopologyFactory",
    "root": "Sharding spec not found",  # which is as it should be for a replicated table
    "torch.fx._symbolic_trace": "is_fx_tracing",
}.items():
    logging.getLogger(_logger).addFilter(lambda r, words=_words: words not in str(r.msg))  # type: ignore[misc]
