"""Each model equals its formula, written here as plain loops, in outputs and gradients."""

from itertools import combinations
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from clickrank.models.catalogue import MODELS
from clickrank.models.layers import BatchNorm
from clickrank.models.layout import Field, Layout, Table
from clickrank.models.network import NUMBER_GAIN, Penalty
from clickrank.models.settings import ModelSettings
from clickrank.pipeline.training.builder import build_network, head_class
from tests.support import services

ACTIVATIONS = {
    "relu": lambda x: x.clamp(min=0),
    "leaky_relu": lambda x: torch.where(x > 0, x, 0.01 * x),
    "gelu": lambda x: x * (1 + torch.erf(x / 2**0.5)) / 2,
    "silu": lambda x: x / (1 + torch.exp(-x)),
    "tanh": torch.tanh,
    "sigmoid": lambda x: 1 / (1 + torch.exp(-x)),
}


def linear(m, row):
    total = m.network.bias[0] + sum(row.w)
    for place, number in enumerate(m.layout.linear_numbers):
        total = total + NUMBER_GAIN * m.network.number_weights[place] * row.numbers[number]
    return total


def fm(m, row):
    return sum(row.v[i] @ row.v[j] for i, j in combinations(range(len(row.v)), 2))


def ffm(m, row):
    v = [vectors.reshape(len(row.v), -1) for vectors in row.v]
    return sum(v[i][j] @ v[j][i] for i, j in combinations(range(len(v)), 2))


def joined(m, row):
    return torch.cat([*row.v, row.numbers[m.layout.deep_numbers]])


def mlp(m, xs):
    for index, layer in enumerate(m.head.mlp.linears):
        xs = [layer.weight @ x + (0 if m.settings.batch_norm else layer.bias) for x in xs]
        if m.settings.batch_norm:
            norm, mean = m.head.mlp.norms[index], sum(xs) / len(xs)
            variance = sum((x - mean) ** 2 for x in xs) / len(xs)
            xs = [(x - mean) / (variance + 1e-5).sqrt() * norm.weight + norm.bias for x in xs]
        xs = [ACTIVATIONS[m.settings.activation](x) for x in xs]
    return [m.head.logit.weight[0] @ x for x in xs]


def cross(m, x0):
    x = x0
    for w, b in zip(m.head.cross.weight, m.head.cross.bias, strict=True):
        x = x0 * (x @ w) + b + x
    return x


def cross_v2(m, x0):
    x, experts = x0, m.settings.experts
    for layer in m.head.cross.layers:
        if experts:
            scores = layer.gate.weight @ x
            gates = (
                scores.exp() / scores.exp().sum()
                if m.settings.gate == "softmax"
                else 1 / (1 + (-scores).exp())
            )
            parts = zip(
                gates,
                layer.u.weight.chunk(experts, 1),
                layer.c,
                layer.v.weight.chunk(experts),
                strict=True,
            )
            x = x + sum(
                g * x0 * (u @ (c @ (v @ x).tanh()).tanh() + layer.bias) for g, u, c, v in parts
            )
        elif m.settings.cross_rank:
            x = x0 * (layer[1].weight @ layer[0].weight @ x + layer[1].bias) + x
        else:
            x = x0 * (layer.weight @ x + layer.bias) + x
    return x


def deep_and_cross(crossing):
    def terms(m, rows):
        x0s = [joined(m, row) for row in rows]
        crossed = [crossing(m, x0) for x0 in x0s]
        if m.settings.structure == "stacked":
            return mlp(m, crossed)
        return [
            m.head.cross_logit.weight[0] @ c + d for c, d in zip(crossed, mlp(m, x0s), strict=True)
        ]

    return terms


# What each model adds to the linear term. POLY2's pairs are checked from raw rows in test_fields.
FORMULAS = {
    "lr": lambda m, rows: [0] * len(rows),
    "poly2": lambda m, rows: [0] * len(rows),
    "fm": lambda m, rows: [fm(m, row) for row in rows],
    "ffm": lambda m, rows: [ffm(m, row) for row in rows],
    "deepfm": lambda m, rows: [
        fm(m, row) + deep
        for row, deep in zip(rows, mlp(m, [joined(m, r) for r in rows]), strict=True)
    ],
    "dcn": deep_and_cross(cross),
    "dcn_v2": deep_and_cross(cross_v2),
}
CROSSES = [
    {},
    {"cross_rank": 2},
    {"experts": 3, "cross_rank": 2},
    {"experts": 2, "gate": "sigmoid"},
]
VARIANTS = [
    *({"name": name} for name in MODELS),
    *({"name": "deepfm", "activation": activation} for activation in ACTIVATIONS),
    *(
        {"name": name, "structure": structure, "batch_norm": normed, "first_order": normed, **extra}
        for name, extras in (("dcn", [{}]), ("dcn_v2", CROSSES))
        for extra in extras
        for structure in ("parallel", "stacked")
        for normed in (False, True)
    ),
    {"name": "deepfm", "batch_norm": True},
]


def build(variant, dims, embedded=None, in_linear=None):
    settings = ModelSettings(**{"mlp": [5, 4], "cross_layers": 3, **variant})
    embedded, in_linear = embedded or [True] * len(dims), in_linear or [True] * len(dims)
    needs = head_class(settings.name).needs(settings, sum(embedded))
    fields = [
        Field(name=str(i), table=i, embedded=e and needs.vectors > 0, linear=w and needs.linear)
        for i, (e, w) in enumerate(zip(embedded, in_linear, strict=True))
    ]
    layout = Layout(
        tables=[
            Table(name=f.name, rows=1, dim=dim * needs.vectors * f.embedded, linear=f.linear)
            for f, dim in zip(fields, dims, strict=True)
        ],
        fields=fields,
        labels=["y"],
        dense={"numbers": 3},
        linear_numbers=[0, 1, 2] if needs.linear else [],
        deep_numbers=[0, 2],
        weighted=False,
    )
    network = build_network(settings, layout).double()
    torch.manual_seed(0)
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return SimpleNamespace(settings=settings, layout=layout, network=network, head=network.head)


def call(network, pooled, numbers, penalty=None, real=None):
    logits, cost = network(pooled, {"numbers": numbers}, {}, real, penalty)
    return logits["y"], cost


def rows_of(m, pooled, numbers):
    for values, own_numbers in zip(pooled, numbers, strict=True):
        cells = values.split([table.width for table in m.layout.tables])
        triples = list(zip(cells, m.layout.tables, m.layout.fields, strict=True))
        yield SimpleNamespace(
            v=[cell[: table.dim] for cell, table, field in triples if field.embedded],
            w=[cell[table.dim] for cell, table, field in triples if field.linear],
            numbers=own_numbers,
        )


def check(m, batch=4):
    pooled = (0.3 * torch.randn(batch, m.layout.width, dtype=torch.double)).requires_grad_()
    numbers, pull = (
        torch.randn(batch, 3, dtype=torch.double),
        torch.randn(batch, dtype=torch.double),
    )
    rarity = torch.rand(batch, len(m.layout.fields), dtype=torch.double)
    rows = list(rows_of(m, pooled, numbers))
    extras = FORMULAS[m.settings.name](m, rows)
    expected = torch.stack(
        [linear(m, row) + extra for row, extra in zip(rows, extras, strict=True)]
    )
    penalty = 0
    for row, rarities in zip(rows, rarity, strict=True):
        for precision, values, key in ((3.0, row.v, "embedded"), (0.7, row.w, "linear")):
            used = [
                r for r, field in zip(rarities, m.layout.fields, strict=True) if getattr(field, key)
            ]
            penalty += sum(
                0.5 * precision * r * (x**2).sum() for r, x in zip(used, values, strict=True)
            )
    found, cost = call(m.network, pooled, numbers, Penalty(rarity, 3.0, 0.7))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(cost, 2 * penalty + torch.zeros_like(cost))
    inputs = [pooled, *m.network.parameters()]
    torch.testing.assert_close(
        torch.autograd.grad(found @ pull + cost, inputs),
        torch.autograd.grad(expected @ pull + penalty, inputs, materialize_grads=True),
    )


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_outputs_and_gradients(variant):
    check(build(variant, [3] * 4))


@pytest.mark.parametrize(("name", "dims"), [("fm", [1] * 3), ("fm", [10] * 3), ("ffm", [32] * 39)])
def test_awkward_widths(name, dims):
    check(build({"name": name}, dims), batch=2)


@given(st.lists(st.tuples(st.integers(1, 9), st.booleans(), st.booleans()), min_size=1, max_size=6))
def test_any_mix_of_widths_and_parts(fields):
    dims, embedded, in_linear = zip(*fields, strict=True)
    check(build({"name": "dcn_v2", "first_order": True}, dims, embedded, in_linear), batch=2)
    check(build({"name": "deepfm"}, [3] * len(dims), embedded, in_linear), batch=2)


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_a_row_scores_the_same_alone(variant):
    m = build(variant | {"dropout": 0.5}, [3] * 4)
    pooled, numbers = torch.randn(5, m.layout.width).double(), torch.randn(5, 3).double()
    m.network.eval()
    alone, together = call(m.network, pooled[:1], numbers[:1]), call(m.network, pooled, numbers)
    torch.testing.assert_close(alone[0], together[0][:1])


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_every_model_compiles_as_one_graph_with_no_gradient_of_its_own(variant):
    """DCN-v2 goes through Inductor too, in `test_inductor_gives_the_same_gradients`."""
    torch.compiler.reset()
    m, graphs = build(variant, [3] * 4), []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    compiled = torch.compile(m.network.float(), fullgraph=True, backend=backend)
    given = torch.randn(5, m.layout.width, requires_grad=True), torch.randn(5, 3)
    for bf16, real in ((False, None), (True, torch.tensor([1.0, 1, 1, 1, 0]))):
        with torch.autocast("cpu", enabled=bf16):
            penalty = Penalty(torch.rand(5, 4), 3.0, 0.7)
            results = [call(network, *given, penalty, real) for network in (m.network, compiled)]
        torch.testing.assert_close(*results)
    assert len(graphs) == 2 and not any("autograd_function" in code for code in graphs)


def test_inductor_gives_the_same_gradients():
    services.program("g++")
    m, results = build({"name": "dcn_v2", "batch_norm": True}, [3] * 4), []
    pooled, numbers = torch.randn(9, m.layout.width, requires_grad=True), torch.randn(9, 3)
    penalty = Penalty(torch.rand(9, 4), 3.0, 0.7)
    for network in (m.network.float(), torch.compile(m.network, fullgraph=True)):
        logits, cost = call(network, pooled, numbers, penalty)
        inputs = [pooled, *m.network.parameters()]
        results.append(torch.autograd.grad(logits.square().sum() + cost, inputs))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


def test_padding_is_in_no_batch_norm_statistic():
    ours, torchs, x = BatchNorm(3), torch.nn.BatchNorm1d(3), torch.randn(8, 3)
    real = torch.tensor([1.0] * 6 + [0.0] * 2)
    torch.testing.assert_close(ours(x, real)[:6], torchs(x[:6]))
    torch.testing.assert_close(ours.state_dict(), torchs.state_dict())


def test_one_row_neither_breaks_batch_norm_nor_moves_its_statistics():
    norm = BatchNorm(3)
    assert norm(torch.randn(1, 3)).isfinite().all()
    assert norm.running_var.tolist() == [1, 1, 1]
