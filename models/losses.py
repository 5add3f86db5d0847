"""Each kind of label's loss, and the logit of a label that is conditional on another."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid, softplus

from clickrank.models.links import Link


def summed_loss(link: Link, logits: Tensor, values: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum over rows. Each loss is least where the prediction is the label's mean."""
    if link.function == "logit":
        # An aggregated row's value is its click rate, and its weight includes its impressions.
        return binary_cross_entropy_with_logits(logits, values, weights, reduction="sum")
    if link.function == "identity":
        return (0.5 * weights * (logits - (values - link.mean) / link.deviation).square()).sum()
    # This is the weighted logistic loss of Covington et al. (2016), whose odds are the mean. Its
    # gradient is bounded in the logit, where Poisson's is not. The factor makes its curvature at
    # the mean equal that of the squared loss above.
    factor = 2 * (link.mean / link.deviation) ** 2
    return (factor * weights * (values / link.mean * softplus(-logits) + softplus(logits))).sum()


def logit_of_both(first: Tensor, second: Tensor) -> Tensor:
    """The logit of sigmoid(first) * sigmoid(second), computed so that neither can underflow."""
    return -torch.logsumexp(torch.stack([-first, -second, -first - second]), 0)


def conditioned(links: dict[str, Link], logits: dict[str, Tensor]) -> dict[str, Tensor]:
    """Multiplies each prediction by the probability of the label that it is `given`.

    The product is what is learnt, over all impressions, as in ESMM (Ma et al., 2018).
    """
    joint = {}
    for name, link in links.items():
        if link.given is None:
            joint[name] = logits[name]
        elif link.function == "logit":
            joint[name] = logit_of_both(joint[link.given], logits[name])
        elif link.function == "log":
            joint[name] = logsigmoid(joint[link.given]) + logits[name]
        else:
            joint[name] = joint[link.given].sigmoid() * logits[name]
    return joint
