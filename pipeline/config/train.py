"""Defines the `train` and `sharding` sections."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from clickrank.models.settings import Settings, Share
from clickrank.pipeline.config.metrics import MetricName

Placement = Literal["table_wise", "row_wise", "column_wise", "table_row_wise", "replicated"]


class TrainSettings(Settings):
    """The `train` section: the optimizers and their schedule, validation, devices and checkpoints.

    The embedding tables learn by Adagrad, and the network, which is all that follows them,
    by Adam. That is why there are two learning rates. Sizes are given over all ranks, so that the
    number of ranks does not change what is learned.
    """

    batch_size: Annotated[int, Field(gt=0, le=1 << 20)] | None = None
    """The number of rows in one training step, over all ranks together."""
    epochs: PositiveInt | None = None
    """The most passes over the training rows. Early stopping may end the run sooner."""
    seed: NonNegativeInt = 0
    """The random seed for the initial weights, the order of the rows, and dropout."""
    learning_rate: PositiveFloat | None = None
    """Adam's learning rate, for the network: all that follows the embedding tables."""
    embedding_learning_rate: PositiveFloat | None = None
    """Adagrad's learning rate, for the embedding tables."""
    embedding_optimizer: Literal["adagrad", "rowwise_adagrad"] = "adagrad"
    """`adagrad` keeps a sum of squared gradients for each weight of a table. `rowwise_adagrad`
    keeps one for each row, which nearly halves the tables' memory.
    """
    initial_accumulator: NonNegativeFloat | None = None
    """The starting value of Adagrad's sum of squared gradients, on the scale of a loss that is
    summed over rows. A larger value makes an id's first steps smaller.
    """
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay, as in AdamW. It applies only to the network's weight matrices."""
    embedding_penalty: NonNegativeFloat | None = None
    """The strength of the L2 penalty on each id's vector. It equals one over the variance of a
    Gaussian prior on that vector's values.
    """
    linear_penalty: NonNegativeFloat | None = None
    """The strength of the L2 penalty on each id's linear weight. It equals one over the variance of
    a Gaussian prior on that weight.
    """
    clip_norm: PositiveFloat | None = None
    """The largest norm allowed for the network's gradient, and for the gradient that each training
    row sends into the embedding tables. By default nothing is clipped.
    """
    warmup_steps: NonNegativeInt = 0
    """Both learning rates rise linearly to their full values over this many first steps."""
    decay: Literal["none", "linear", "cosine"] = "linear"
    """The curve along which both learning rates fall to zero by the last planned step. `none` turns
    the decay off.
    """
    decay_from: Share = 0.5
    """The share of the planned steps that pass before the learning rates begin to decay."""
    plateau_factor: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Both learning rates are multiplied by this after each validation that is not a new best."""
    average_weights: bool | None = None
    """Whether validation judges, and keeps, the mean of the weights since the last validation. That
    starts in the second epoch, and takes a copy of the weights in memory and in checkpoints.
    """
    patience: NonNegativeInt | None = None
    """Training stops early after this many validations in a row that are not the best so far. With
    0 it never stops early.
    """
    validate_every: PositiveInt | None = None
    """The number of training steps between validations."""
    monitor: MetricName | None = None
    """The validation metric that picks the best checkpoint and decides on early stopping, such as
    `auc`, `request_auc`, `ndcg@10` or `labels.liked.auc`. The default is `logloss`, or `rmse` for a
    number, or with several labels `loss`, the weighted sum over all of them.
    """
    workers: PositiveInt | None = None
    """How many ranks (training processes) to start, unless torchrun has started them. The default
    is as many of the GPUs as the batch can keep busy or the tables need, or one if there is no GPU.
    """
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """The kind of device to train on. `auto` uses GPUs if there are any."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """The number format of the network's matrix products. `auto` is bf16 if the hardware supports
    it natively, and otherwise fp32.
    """
    kernels: Literal["auto", "stock", "fused"] = "auto"
    """Which code runs a training step. `stock` is plain torch and TorchRec, and is what GPUs run.
    `fused` swaps in CPU kernels that give the same results sooner. `auto` uses those on a CPU if
    the run is long enough to repay the time that compiling them takes.
    """
    compile: bool = False
    """Whether to compile the network and its loss with `torch.compile` and, on a GPU, to launch
    them as CUDA graphs. It is meant for long runs on GPUs, since compiling takes up to a minute.
    """
    profile: bool = False
    """Whether to record ten steps with torch's profiler, as `profile/rank0.json` and so on in the
    output.
    """
    reader: Literal["auto", "thread", "process"] = "auto"
    """Where each rank's batches are made. In a `process` of their own they never hold up the loop,
    but that takes a second to start and copies each batch once more. `auto` is `process` on GPUs.
    """
    checkpoint_every: PositiveInt | None = None
    """The number of steps between checkpoints. By default one is written every five minutes. One is
    also written at each best validation and at the end.
    """
    keep_checkpoints: PositiveInt = 2
    """How many of the latest checkpoints to keep, in addition to the best one."""
    checkpoint_mode: Literal["auto", "background", "in_place"] = "auto"
    """How checkpoints are written. `background` copies the state and writes the copy while training
    goes on. `in_place` needs no copy, but training waits for it. `auto` is `background` if the copy
    fits in half of the free memory.
    """
    timeout: PositiveFloat = 600
    """How many seconds a rank waits for the other ranks before it ends the job."""
    restarts: NonNegativeInt = 3
    """How many times Ray Train may restart the ranks after one of them dies."""

    @property
    def rowwise(self) -> bool:
        return self.embedding_optimizer == "rowwise_adagrad"


class ShardingSettings(Settings):
    """The `sharding` section: how the embedding tables are stored and spread over the ranks.

    TorchRec's planner places the tables by itself, so most runs need none of these keys.
    """

    tables: dict[str, Placement] = {}
    """Maps a table's name to the placement that it must have. The name `"*"` stands for all tables
    that are not named. TorchRec's planner places any that are left.
    """
    table_precision: Literal["fp32", "fp16"] = "fp32"
    """The number format of the embedding tables' weights. Adagrad's state always stays fp32."""
    exchange_precision: Literal["fp32", "bf16"] = "fp32"
    """The number format in which ranks exchange pooled vectors and gradients. `bf16` halves their
    traffic. It rounds them too, so the number of ranks then changes the result slightly.
    """
    intra_node_bandwidth: PositiveFloat = 600
    """The GB a second between two GPUs of a node, which the planner weighs. PCIe gives about 25."""
    inter_node_bandwidth: PositiveFloat = 12.5
    """The GB a second that each GPU has to other nodes. A 100 Gbit/s link of its own gives 12.5."""

    @property
    def weight_bytes(self) -> int:
        return 2 if self.table_precision == "fp16" else 4
