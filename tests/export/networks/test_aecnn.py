"""Test the STFT-AECNN network and its triplet loss against the definitions in the paper."""

import itertools

import pytest
import torch
from msgspec.structs import replace

from export.networks.aecnn import SeamAttention, compute_triplet_loss
from export.networks.layers import count_parameters
from export.tasks.classification.metrics import compute_joint_loss
from export.tasks.registry import load_recipe


def test_parameter_count_matches_paper():
    recipe = replace(load_recipe("aecnn-paper"), targets=tuple("abcde"))
    assert round(count_parameters(recipe.new_network()) / 1e6, 2) == 0.43


def test_attention_matches_paper_equation():
    attention = SeamAttention(128)
    x = torch.randn(2, 128, 4, 4)

    convolved_pools = [
        torch.conv1d(pooled[:, None], attention.kernel[None, None], padding="same")
        for pooled in (x.mean((2, 3)), x.amax((2, 3)))
    ]
    weights = torch.sigmoid(sum(convolved_pools))[:, 0, :, None, None]
    expected = attention.alpha * x * weights + (1 - attention.alpha) * x
    torch.testing.assert_close(attention(x), expected)


def test_joint_loss_is_invariant_to_embedding_scale():
    """Otherwise, training could lower the triplet loss by shrinking every embedding."""
    torch.manual_seed(0)
    recipe = replace(load_recipe("aecnn-paper"), targets=("a", "b"))
    network = recipe.new_network(background=False).eval()
    # With zero weights in the head, the cross-entropy does not depend on the embedding.
    network.head.weight.data.zero_()
    class_indices = torch.tensor([0, 0, 1, 1])
    features = torch.rand(4, 16, 16, 12) * torch.tensor([1, 90, 2, 60])[:, None, None, None]

    original_loss = compute_joint_loss(recipe, network, features, class_indices)
    network.body.register_forward_hook(lambda _layer, _inputs, embedding: embedding / 100)
    scaled_loss = compute_joint_loss(recipe, network, features, class_indices)
    assert original_loss.item() == pytest.approx(scaled_loss.item(), abs=1e-5)


def test_triplet_loss_is_mean_over_valid_triplets():
    embedding = torch.randn(7, 3)
    class_indices = torch.tensor([0, 0, 1, 1, 1, 2, 0])
    margin = 0.3

    losses = []
    for anchor, positive, negative in itertools.permutations(range(7), 3):
        if class_indices[anchor] == class_indices[positive] != class_indices[negative]:
            positive_distance = (embedding[anchor] - embedding[positive]).square().sum()
            negative_distance = (embedding[anchor] - embedding[negative]).square().sum()
            losses.append(positive_distance - negative_distance + margin)

    expected = torch.stack(losses).relu().mean()
    torch.testing.assert_close(compute_triplet_loss(embedding, class_indices, margin), expected)
