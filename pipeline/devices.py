"""Finds the GPUs that a job can train on. Torch is imported only when a function needs it."""

import os
import sys
import warnings
from pathlib import Path

from clickrank.pipeline import cluster
from clickrank.pipeline.config.train import TrainSettings
from clickrank.pipeline.errors import UserError

DEVICE_FILES = Path("/dev")


def under_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ and "MASTER_ADDR" in os.environ


def gpu_count(settings: TrainSettings, wanted: int = 0) -> int:
    """How many GPUs training may use, which is 0 on CPUs. A Ray cluster is asked for `wanted`."""
    if settings.device == "cpu":
        return 0
    if cluster.address() and not under_torchrun():
        found = cluster.gpus(wanted)
        if settings.device == "cuda" and not found:  # they are still to come
            found = wanted or sys.maxsize
    else:
        import torch

        found = torch.cuda.device_count()
    given = int(os.environ["WORLD_SIZE"]) if under_torchrun() else settings.workers
    return found and (given or found)


def device_type(settings: TrainSettings) -> str:
    """Settles `train.device` for this machine, and refuses to leave a GPU unused in silence."""
    import torch

    if settings.device == "cpu":
        return "cpu"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return "cuda"
    hidden = os.getenv("CUDA_VISIBLE_DEVICES") in ("", "-1")
    present = any(DEVICE_FILES.glob("nvidia[0-9]*")) and not hidden
    if settings.device == "auto" and not present:
        return "cpu"
    if not present:
        cause = "CUDA_VISIBLE_DEVICES hides them all" if hidden else "there is no /dev/nvidia0"
        raise UserError(f"train.device is cuda, but torch sees no GPU: {cause}.")
    if torch.version.cuda is None:
        cause = "torch was installed without CUDA, so install the cuda extra"
    elif caught:  # this is how torch reports a driver that is too old
        cause = str(caught[0].message).split(" Please ")[0].rstrip(".")
    else:
        cause = (
            f"torch finds no driver for CUDA {torch.version.cuda}. Check that the folder with "
            "libcuda.so.1 is on LD_LIBRARY_PATH; on GKE it is /usr/local/nvidia/lib64"
        )
    raise UserError(
        f"This machine has a GPU that cannot be used: {cause}. "
        "To train on the CPU all the same, set train.device=cpu."
    )
