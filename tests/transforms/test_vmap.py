import collections
import copy
import dataclasses
import pickle

import pytest
import torch
from devices import DEVICE
from expecttest import assert_expected_inline
from oracles import check_map, loop, message_of
from torch import nn
from torch.testing import assert_close

from torchext import vmap

pytestmark = pytest.mark.usefixtures("no_loop")

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Stats:
    mean: torch.Tensor
    label: str = "stats"


@pytest.mark.parametrize("in_dim", [0, 1, 2, -1, -3])
@pytest.mark.parametrize("out_dim", [0, 1, -1, -2])
def test_dims(in_dim, out_dim):
    x = torch.randn(2, 3, 4)
    want = torch.stack([row.sum(0) for row in x.unbind(in_dim)], out_dim)
    assert_close(vmap(lambda row: row.sum(0), in_dim, out_dim)(x), want)


def test_nested_containers_with_nested_dims():
    a, b, c = torch.randn(3, 2), torch.randn(2, 3), torch.randn(2)

    def func(tree, scale):
        total = tree["pair"].left * tree["pair"].right + tree["rest"][0]
        return {"total": total * scale, "both": [total.sum(), tree["rest"][0]]}

    in_dims = ({"rest": None, "pair": Pair(0, -1)}, None)
    got = vmap(func, in_dims, {"total": 1, "both": [0, None]})({"pair": Pair(a, b), "rest": [c]}, 2)
    total = a * b.T + c
    assert_close(got, {"total": 2 * total.T, "both": [total.sum(1), c]})


def test_keywords_and_unmapped_containers_arrive_as_they_are():
    seen, weight = [], torch.randn(2)
    got = vmap(lambda x, log, *, w: log.append(w) or x * w, (0, None))(
        torch.ones(3, 2), seen, w=weight
    )
    assert_close(got, weight.expand(3, 2))
    assert len(seen) == 1 and seen[0] is weight


def test_nesting_gives_an_outer_product():
    a, b = torch.randn(3, 2), torch.randn(4, 2)
    assert_close(vmap(lambda x: vmap(lambda y: x @ y)(b))(a), a @ b.T)
    assert_close(vmap(vmap(torch.dot, (None, 0)), (0, None))(a, b), a @ b.T)


def test_an_output_that_ignores_the_input_is_a_real_copy():
    constant = torch.zeros(2)
    got = vmap(lambda x: constant)(torch.ones(3))
    got[0] = 1
    assert_close(got, torch.tensor([[1.0, 1], [0, 0], [0, 0]]))
    assert not constant.any()


def test_outputs_that_are_not_tensors():
    x = torch.randn(3, 4)
    stats, pair, nothing, number = vmap(lambda r: (Stats(r.mean()), Pair(r, "s"), None, 7))(x)
    assert_close(stats.mean, x.mean(1))
    assert_close(pair.left, x)
    assert (stats.label, pair.right, nothing, number) == ("stats", "s", None, 7)


def test_dataclass_input():
    @dataclasses.dataclass
    class Point:
        x: torch.Tensor
        y: torch.Tensor

    point = Point(torch.randn(3), torch.randn(3))
    assert_close(vmap(lambda p: p.x * p.y)(point), point.x * point.y)


@pytest.mark.parametrize("chunk_size", [1, 2, 5, 9])
def test_chunks(chunk_size):
    x, w = torch.randn(2, 5), torch.randn(2)
    sizes = []

    def func(column):
        sizes.append(column.shape)
        return column * w, w.sum(), None

    got = vmap(func, 1, (1, None, None), chunk_size=chunk_size)(x)
    assert_close(got, (x * w[:, None], w.sum(), None))
    assert len(sizes) == -(-5 // chunk_size)


@pytest.mark.parametrize("size", [0, 1])
def test_tiny_batches(size):
    net = nn.Sequential(
        nn.Conv2d(1, 2, 2), nn.GroupNorm(1, 2), nn.MaxPool2d(2), nn.Flatten(0), nn.Linear(2, 3)
    )
    x = torch.randn(2, 1, 1, 3, 3)
    got = vmap(lambda image: net(image).log_softmax(0))(x[:size])
    assert_close(got, loop(lambda image: net(image).log_softmax(0))(x)[:size])
    got.sum().backward()
    assert all(p.grad.shape == p.shape for p in net.parameters())


def test_the_example_has_its_own_metadata():
    def func(x):
        assert (x.shape, x.dim(), x.numel(), x.device.type) == ((2, 4), 2, 8, DEVICE)
        assert x.is_contiguous() and not x.t().is_contiguous()
        return x.new_tensor([1.0, 2.0]) + x.new(2).fill_(1) + x[:, 0]

    check_map(func, torch.randn(3, 2, 4))


def test_a_view_that_the_batch_is_in_the_way_of():
    x = torch.randn(2, 3, 4)
    check_map(lambda m: (m + 1).view(-1), x, in_dims=1)
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        vmap(lambda m: m.t().view(-1))(x)


def test_reshaping_in_place_leaves_the_callers_tensor_alone():
    check_map(lambda x: x.unsqueeze_(0).t_().squeeze_() * 2, torch.randn(3, 2))


def test_a_mapped_method_binds_and_a_mapped_module_copies():
    class Scaler:
        factor = 3

        @vmap
        def broken(self, x):
            return x

        scale = vmap(lambda self, x: x * self.factor, (None, 0))

    assert_close(Scaler().scale(torch.ones(2)), torch.full((2,), 3.0))
    assert "cannot map dimension 0 of self" in message_of(Scaler().broken, torch.ones(2))
    mapped, x = vmap(nn.Linear(2, 2)), torch.randn(3, 2)
    assert_close(pickle.loads(pickle.dumps(mapped))(x), mapped(x))
    assert_close(copy.deepcopy(mapped)(x), mapped(x))
    assert (vmap(torch.sin).__name__, vmap(torch.sin).__doc__) == ("sin", torch.sin.__doc__)


def test_errors_name_the_argument():
    def model(params, x):
        return x

    def say(*args, func=model, **options):
        return message_of(lambda: vmap(func, **options)(*args))

    params, x = {"w": torch.ones(3, 2), "layers": [torch.ones(4)]}, torch.ones(3)
    assert_expected_inline(
        say(params, x),
        """\
ValueError: vmap: the mapped dimensions differ in size:
  3 in params['w'] (dimension 0 of [3, 2]), x (dimension 0 of [3])
  4 in params['layers'][0] (dimension 0 of [4])
Make them equal, or put None in in_dims for what all examples share.""",
    )
    assert_expected_inline(
        say(params, x, in_dims=(None, 1)),
        """ValueError: vmap: cannot map dimension 1 of x, which is a float32 tensor of shape [3]. Use an int from -1 to 0, or None in in_dims to leave it unmapped.""",
    )
    assert_expected_inline(
        say(1.5, x),
        """ValueError: vmap: cannot map dimension 0 of params, which is of type float. Use None in in_dims to leave it unmapped.""",
    )
    assert_expected_inline(
        say(params, x, in_dims=(0,)),
        """ValueError: vmap: in_dims has 1 entries, but describes 2. It must mirror the positional arguments, with an int or None for each tensor or container.""",
    )
    assert_expected_inline(
        say(params, x, in_dims=({"w": 0}, 0)),
        """ValueError: vmap: in_dims[0] has the keys ['w'], but describes the keys ['w', 'layers']. It must mirror the positional arguments, with an int or None for each tensor or container.""",
    )
    assert_expected_inline(
        say(params, x, in_dims=(None, "0")),
        """ValueError: vmap: in_dims[1] is '0', but must be an int, None, or a container of those. It must mirror the positional arguments, with an int or None for each tensor or container.""",
    )
    assert_expected_inline(
        say(params, x, in_dims=None),
        """ValueError: vmap: in_dims must be an int, or a tuple with an entry for each positional argument, not None""",
    )
    assert_expected_inline(
        say(params, x, in_dims=(None, None)),
        """ValueError: vmap: there is nothing to map. Pass at least one tensor by position, with an int for it in in_dims (which is (None, None)).""",
    )
    assert_expected_inline(
        say(None, x, in_dims=(None, 0), out_dims=2),
        """ValueError: vmap: out_dims is 2 for output, which has shape [] in each example. Use an int from -1 to 0.""",
    )
    assert_expected_inline(
        say(None, x, in_dims=(None, 0), out_dims=None),
        """ValueError: vmap: out_dims is None for output, but it depends on the mapped inputs. Give it a dimension in out_dims.""",
    )
    assert_expected_inline(
        say(None, x, in_dims=(None, 0), out_dims=(0, 0)),
        """ValueError: vmap: out_dims is a tuple, but describes a single Tensor. It must mirror what the function returns, with an int or None for each tensor or container.""",
    )
    assert_expected_inline(
        say(x, randomness="random"),
        """ValueError: vmap: randomness must be one of "error", "same", "different", not 'random'""",
    )
    assert_expected_inline(
        say(x, chunk_size=0),
        """ValueError: vmap: chunk_size must be a positive int or None, not 0""",
    )
    assert_expected_inline(
        say(x, func=x),
        """TypeError: vmap: func must be callable, not Tensor. Write vmap(f)(x), and not vmap(f(x)).""",
    )


def test_any_mapping_is_a_container():
    class Encoding(collections.UserDict):
        pass

    class Odd(collections.UserDict):
        def __init__(self):
            super().__init__(x=x)

    x = torch.randn(3, 2)
    doubled = vmap(lambda given: type(given)({"y": given["x"] * 2}))(Encoding(x=x))
    assert type(doubled) is Encoding
    assert_close(doubled["y"], x * 2)
    assert "Odd(a_dict) does not make another" in message_of(vmap(len), Odd())


def test_a_flat_call_checks_as_any_other(each_way):
    def frees_an_argument(x, y):
        second.data = torch.empty(0)
        return x, x

    with pytest.raises(ValueError, match="out_dims is False"):
        vmap(torch.sin, out_dims=False)(torch.ones(2))
    second = torch.ones(2)
    assert vmap(frees_an_argument)(torch.ones(2), second)[0].shape == (2,)
