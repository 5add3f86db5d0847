"""The heads and losses for several labels equal their formulas, written here as plain loops."""

import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from clickrank.models.layers import Dropout
from clickrank.models.layout import Field, Layout, Table
from clickrank.models.links import Link
from clickrank.models.losses import summed_loss
from clickrank.models.network import NUMBER_GAIN
from clickrank.models.position import EFFECT_GAIN, MIX_GAIN
from clickrank.models.settings import ModelSettings
from clickrank.pipeline.training.builder import build_network
from tests.test_models import cross, cross_v2, fm

LINKS = {
    "click": Link(),
    "cart": Link(given="click"),
    "buy": Link(given="cart"),
    "watch": Link(function="log", mean=30, deviation=50, given="click"),
    "profit": Link(function="identity", deviation=4, given="buy"),
    "mood": Link(function="identity", mean=-3, deviation=2),
}
FIELDS, DIM = 3, 2


def build(**settings):
    layout = Layout(
        tables=[Table(name=str(i), rows=1, dim=DIM, linear=len(LINKS)) for i in range(FIELDS)],
        fields=[Field(name=str(i), table=i, embedded=True, linear=True) for i in range(FIELDS)],
        labels=list(LINKS),
        links=LINKS,
        positions=4,
        dense={"numbers": 2},
        linear_numbers=[0, 1],
        deep_numbers=[0, 1],
        weighted=False,
    )
    settings = ModelSettings(mlp=[5, 4, 3], **settings)
    network = build_network(settings, layout).double()
    network.settings = settings
    torch.manual_seed(0)
    for name, parameter in network.named_parameters():
        torch.nn.init.normal_(parameter, std=0.02 if "position" in name else 0.3)
    return network, layout


def mlp(module, x):
    for layer in module.linears:
        x = layer.weight @ x + layer.bias
        x = x / (1 + torch.exp(-x))
    return x


def mixed(gate, x, outputs):
    shares = (gate.weight @ x).exp()
    return sum(share * output for share, output in zip(shares, outputs, strict=True)) / shares.sum()


def hidden(module, x, label):
    if module.bottom is not None:
        return mlp(module.towers[label], mlp(module.bottom, x))
    xs, common = [x] * len(LINKS), x
    for level in module.levels:
        shared = [mlp(expert, common) for expert in level.shared]
        own = [[mlp(e, mine) for e in experts] for experts, mine in zip(level.own, xs, strict=True)]
        xs = [mixed(g, mine, shared + ys) for g, mine, ys in zip(level.gates, xs, own, strict=True)]
        if level.shared_gate is not None:
            common = mixed(level.shared_gate, common, shared + [y for ys in own for y in ys])
    return mlp(module.towers[label], xs[label])


def logit(m, cells, numbers, label):
    head, name, vectors = m.head, m.settings.name, [cell[:DIM] for cell in cells]
    total = m.bias[label] + sum(cell[DIM + label] for cell in cells)
    total = total + NUMBER_GAIN * m.number_weights[2 * label : 2 * label + 2] @ numbers
    x = torch.cat([*vectors, numbers])
    if name == "deepfm":
        total = total + head.fm_share[label] * fm(m, SimpleNamespace(v=vectors))
    elif m.settings.structure == "stacked":
        x = (cross if name == "dcn" else cross_v2)(m, x)
    else:
        total = total + head.cross_logit.weight[label] @ (cross if name == "dcn" else cross_v2)(
            m, x
        )
    return total + head.logit.weight[label] @ hidden(head.mlp, x, label)


@pytest.mark.parametrize(
    "sharing",
    [
        {"sharing": "shared"},
        {"sharing": "mmoe"},
        {"sharing": "ple"},
        {"sharing": "ple", "levels": 2, "label_experts": 2, "shared_experts": 2},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("name", "structure"),
    [("deepfm", "stacked")] + [(n, s) for n in ("dcn", "dcn_v2") for s in ("stacked", "parallel")],
)
def test_outputs_and_gradients(name, structure, sharing):
    m, layout = build(name=name, structure=structure, **sharing)
    pooled = (0.3 * torch.randn(3, layout.width, dtype=torch.double)).requires_grad_()
    numbers, pull = torch.randn(3, 2, dtype=torch.double), torch.randn(len(LINKS), 3).double()
    found = torch.stack(list(m(pooled, {"numbers": numbers}, {})[0].values()))
    expected = torch.stack(
        [
            logit(m, row.chunk(FIELDS), own, label)
            for label in range(len(LINKS))
            for row, own in zip(pooled, numbers, strict=True)
        ]
    ).view_as(found)
    torch.testing.assert_close(found, expected)
    inputs = [pooled, *m.head.parameters(), m.bias, m.number_weights]
    torch.testing.assert_close(
        *(torch.autograd.grad((z * pull).sum(), inputs) for z in (found, expected))
    )


@pytest.mark.parametrize("sharing", ["shared", "mmoe", "ple"])
def test_it_compiles_as_one_graph(sharing):
    torch.compiler.reset()
    m, layout = build(sharing=sharing, levels=2, batch_norm=True, dropout=0.2)

    def step(pooled, numbers, positions):
        return m.outcomes(m(pooled, {"numbers": numbers}, {})[0], positions)

    given = torch.randn(4, layout.width).double(), torch.randn(4, 2).double(), torch.arange(4)
    results = []
    for function in (step, torch.compile(step, fullgraph=True, backend="eager")):
        torch.manual_seed(0)
        results.append(function(*given))
    torch.testing.assert_close(*results)


@given(st.lists(st.floats(-8, 8), min_size=6, max_size=6), st.integers(0, 3))
def test_predictions_multiply_by_their_conditions_and_by_the_chance_of_being_seen(values, at):
    m, expected = build()[0].requires_grad_(False), {}
    logits = dict(zip(LINKS, torch.tensor(values, dtype=torch.double)[:, None], strict=True))
    found = m.outcomes(logits, torch.tensor([at]))
    for place, ((name, link), z) in enumerate(zip(LINKS.items(), values, strict=True)):
        effects = (EFFECT_GAIN * m.position.effects.view(len(LINKS), -1)[place]).tolist()
        z += effects[at]
        if link.function == "logit":
            mix = 1 / (1 + math.exp(-MIX_GAIN * m.position.mixes[place]))
            seen = math.exp(mix * min(effects[at] - effects[0], 0))
            own = seen / (1 + seen * math.exp(-z))
        else:
            own = (
                link.mean * math.exp(z)
                if link.function == "log"
                else link.mean + link.deviation * z
            )
        expected[name] = own * expected.get(link.given, 1)
        assert link.predictions(found[name].numpy())[0] == pytest.approx(
            expected[name], rel=1e-6, abs=1e-12
        )


@given(
    st.lists(
        st.tuples(st.floats(-5, 5), st.floats(0, 1), st.floats(0.1, 3)), min_size=1, max_size=5
    )
)
def test_each_loss_equals_its_formula_and_is_least_at_the_mean(rows):
    def formula(link, z, y):
        if link.function == "identity":
            return 0.5 * ((link.mean + link.deviation * z - y) / link.deviation) ** 2
        p = 1 / (1 + math.exp(-z))
        if link.function == "logit":
            return -y * math.log(p) - (1 - y) * math.log(1 - p)
        return (
            2 * (link.mean / link.deviation) ** 2 * -(y / link.mean * math.log(p) + math.log(1 - p))
        )

    logits, values, weights = torch.tensor(rows, dtype=torch.double).T
    for link in (LINKS[name] for name in ("click", "watch", "mood")):
        expected = sum(w * formula(link, z, y) for z, y, w in rows)
        assert summed_loss(link, logits, values, weights) == pytest.approx(expected)
        constant = torch.tensor(0.3, dtype=torch.double, requires_grad=True)
        shifted = 0.1 * (values - values @ weights / weights.sum())
        shifted += link.predictions(constant.detach().numpy())
        summed_loss(link, constant.expand(len(rows)), shifted, weights).backward()
        assert abs(constant.grad) < 1e-9


@pytest.mark.parametrize("shape", [(1000, 128), (3001, 7)])
def test_dropout_drops_its_share_evenly_and_keeps_the_mean(shape):
    torch.manual_seed(0)
    dropped = Dropout(0.3)(torch.ones(shape))
    assert dropped.unique().tolist() == pytest.approx([0, 1 / 0.7])
    assert (dropped == 0).float().mean() == pytest.approx(0.3, abs=0.01)
    assert (dropped.mean(0) - 1).abs().max() < 0.08
