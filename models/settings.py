"""The `model` section of a config. Needs no torch."""

from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

Activation = Literal["relu", "leaky_relu", "gelu", "silu", "tanh", "sigmoid"]
Share = Annotated[float, Field(ge=0, lt=1)]


class Settings(BaseModel):
    """The base of every section of a config.

    An unknown key is refused, so that a misspelling cannot pass in silence. The docstring of each
    attribute is its entry in docs/config.md. A key left at None is off, or chosen from the log.
    """

    model_config = ConfigDict(
        extra="forbid",
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
    )


class Named(Settings):
    """An entry of a list in a config, for which a bare name is short for `{name: ...}`."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str | int) else value


class ModelSettings(Settings):
    """The keys of all models. Each ignores the others' keys, so one config can try them all."""

    name: str = "dcn_v2"
    """lr, poly2, fm, ffm, deepfm, dcn, dcn_v2, or `module:Class` for a head of your own."""
    embedding_dim: PositiveInt | None = None
    """Length of an id's vector; in FFM, of each of its vectors."""
    init_std: PositiveFloat = 0.01
    """Standard deviation of the initial vectors."""
    linear_features: list[str] | None = None
    """The features in the linear part. All, by default."""
    embedded_features: list[str] | None = None
    """The features in the FM, cross and MLP parts. All, by default."""
    mlp: list[PositiveInt] | None = None
    """Widths of the hidden layers."""
    activation: Activation = "silu"
    """The function after each hidden layer. ReLU's kink lets rounding differences grow."""
    batch_norm: bool | None = None
    """Normalize each hidden layer over the batch, or over each of its `norm_slices`."""
    norm_slices: Annotated[int, Field(gt=0, le=256)] | None = None
    """Into how many equal slices batch norm cuts the global batch. If the number of ranks divides
    this, they need not wait for each other in every layer. If you set `batch_norm` yourself, the
    default is 1.
    """
    dropout: Share | None = None
    """The share of each hidden layer's outputs that training drops."""
    cross_layers: NonNegativeInt | None = None
    """DCN and DCN-v2: depth of the cross network."""
    structure: Literal["parallel", "stacked"] = "stacked"
    """DCN and DCN-v2: the MLP on top of the cross network, or beside it."""
    first_order: bool = True
    """DCN and DCN-v2: add LR's logit."""
    cross_rank: NonNegativeInt | None = None
    """DCN-v2: the rank of each cross matrix, or of each expert. 0 is full, or 32 for experts."""
    vector_gain: PositiveFloat | None = None
    """DCN-v2: multiplies the ids' vectors. They start small, and their products are smaller still,
    so without a gain the cross layers take many epochs to matter.
    """
    experts: PositiveInt | None = None
    """DCN-v2: use a mixture of this many low-rank experts."""
    gate: Literal["softmax", "sigmoid"] = "softmax"
    """DCN-v2: how the experts are mixed."""
    sharing: Literal["shared", "mmoe", "ple"] = Field(
        default="shared", exclude_if=lambda v: v == "shared"
    )
    """With several labels: how they share the hidden layers. `shared` is one bottom for all, `mmoe`
    gives each label a gate over shared experts, and `ple` also gives each label experts of its own.
    """
    shared_experts: PositiveInt | None = Field(default=None, exclude_if=lambda v: v is None)
    """How many experts the labels share. The default is 3 for `mmoe` and 1 for `ple`."""
    label_experts: PositiveInt = Field(default=1, exclude_if=lambda v: v == 1)
    """PLE: how many experts each label has to itself."""
    levels: PositiveInt = Field(default=1, exclude_if=lambda v: v == 1)
    """PLE: how many levels of experts are stacked."""
    pairs: list[tuple[str, str]] | None = None
    """POLY2: the pairs of features. All, by default."""
    pair_table_rows: PositiveInt | None = None
    """POLY2: rows in the table that pairs are hashed into."""
    max_pairs: Annotated[int, Field(gt=0, le=100_000)] = 4096
    """POLY2: the most pairs of ids in a row."""
    options: dict[str, Any] = {}
    """Free-form settings for a head of your own."""
