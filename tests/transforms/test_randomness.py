import pytest
import torch
import torch.nn.functional as F
from devices import DEVICE
from torch.testing import assert_close

from torchext import grad, loop_fallback, vmap

pytestmark = pytest.mark.usefixtures("no_loop")

DRAWS = {
    "rand": lambda x: torch.rand(64),
    "randn_like": torch.randn_like,
    "randint": lambda x: torch.randint(1000, (64,)),
    "randint_like": lambda x: torch.randint_like(x, 1000),
    "randperm": lambda x: torch.randperm(64),
    "dropout": lambda x: F.dropout(x, 0.5),
    "dropout1d": lambda x: F.dropout1d(x.view(64, 1), 0.5),
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.5, training=True),
    "native_dropout": lambda x: torch.native_dropout(x, 0.5, True)[0],
    "fresh.normal_": lambda x: torch.empty(64).normal_(),
    "mapped.uniform_": lambda x: x.clone().uniform_(),
    "exponential_": lambda x: x.clone().exponential_(),
    "bernoulli": torch.bernoulli,
    "bernoulli_": lambda x: torch.empty(64).bernoulli_(x),
    "normal": lambda x: torch.normal(x, x),
    "multinomial": lambda x: torch.multinomial(x, 20),
    "multinomial, replacing": lambda x: torch.multinomial(x, 20, replacement=True),
    "rrelu": lambda x: F.rrelu(-x, training=True),
    "attention": lambda x: F.scaled_dot_product_attention(
        *[x.view(1, 1, 16, 4)] * 3, dropout_p=0.5
    ),
}


def distinct_rows(batch):
    return len(batch.flatten(1).unique(dim=0))


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_the_three_modes(draw):
    x = torch.full((5, 64), 0.5)
    with pytest.raises(RuntimeError, match='randomness="error"'):
        vmap(draw)(x)
    for chunk_size in (None, 2):
        different = vmap(draw, randomness="different", chunk_size=chunk_size)(x)
        same = vmap(draw, randomness="same", chunk_size=chunk_size)(x)
        assert (distinct_rows(different), distinct_rows(same)) == (5, 1)
        one = draw(x[0])
        assert (same.shape[1:], same.dtype) == (different.shape[1:], different.dtype)
        assert (same.shape[1:], same.dtype) == (one.shape, one.dtype)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_each_example_follows_its_own_distribution(randomness):
    def draw(p):
        weights = torch.stack([1 - p, p])
        picks = torch.multinomial(weights.expand(4000, 2), 1).float().mean()
        repeats = torch.multinomial(weights, 4000, replacement=True).float().mean()
        coins = torch.bernoulli(p.expand(4000)).mean()
        return torch.stack([picks, repeats, coins, torch.normal(p.expand(4000), 0.3).mean()])

    p = torch.tensor([0.1, 0.5, 0.8])
    # Four standard errors.
    assert_close(vmap(draw, randomness=randomness)(p), p[:, None].expand(3, 4), atol=0.032, rtol=0)


def test_same_draws_for_an_operator_with_no_rule_for_that():
    with loop_fallback("allow"):
        got = vmap(torch.poisson, randomness="same")(torch.full((3, 50), 9.0))
    assert distinct_rows(got) == 1 and got.std() > 1


def test_same_with_an_explicit_generator_moves_it_on_once():
    ours, theirs = (torch.Generator(DEVICE).manual_seed(1) for _ in range(2))
    got = vmap(lambda x: torch.rand(4, generator=ours), randomness="same", chunk_size=2)(
        torch.ones(5)
    )
    assert_close(got, torch.rand(4, generator=theirs).expand(5, 4))
    assert_close(ours.get_state(), theirs.get_state())


@pytest.mark.parametrize(
    ("outer", "inner", "count"),
    [
        ("same", "same", 1),
        ("same", "different", 3),
        ("different", "same", 2),
        ("different", "different", 6),
    ],
)
@pytest.mark.parametrize("name", ["rand", "dropout", "fresh.normal_"])
def test_nested_modes(name, outer, inner, count):
    got = vmap(vmap(DRAWS[name], randomness=inner), randomness=outer)(torch.ones(2, 3, 64))
    assert distinct_rows(got.flatten(0, 1)) == count


def test_dropout_uses_one_mask_forward_and_backward():
    def total(x):
        kept = F.dropout(x, 0.5)
        return kept.sum(), kept

    grads, kept = vmap(grad(total, has_aux=True), randomness="different")(torch.ones(4, 32))
    assert_close(grads, kept)


def test_an_operator_that_draws_nothing_this_time_is_no_error():
    x = torch.randn(3, 4)
    assert_close(vmap(lambda r: F.rrelu(F.dropout(r, 0.5, training=False)))(x), F.rrelu(x))


def test_different_numbers_do_not_fit_in_a_shared_tensor():
    shared = torch.zeros(3)
    with pytest.raises(RuntimeError, match="from outside the mapped function"):
        vmap(lambda x: shared.normal_(), randomness="different")(torch.ones(2))
