"""`per_example`, against a loop of plain autograd over the rows."""

import copy
import dataclasses
import gc
import inspect
import io
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
import torch.nn.utils.prune
from devices import DEVICE
from expecttest import assert_expected_inline
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchext
from torchext import per_example
from torchext.gradients.factors.factored import Factored

pytestmark = pytest.mark.usefixtures("no_loop")


def mlp(width=24):
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 3)).double()


def batch(count=6):
    return torch.randn(count, 4, dtype=torch.float64), torch.randint(3, (count,))


def trained(model):
    return [p for p in model.parameters() if p.requires_grad]


def accumulated(model):
    return torch.cat([p.grad.flatten() for p in trained(model)])


def cross_entropy(model, x, y):
    return F.cross_entropy(model(x), y)


def rows_of(model, loss, *inputs):
    """Each example's gradient. Call it before `per_example`."""
    losses = (loss(model, *(x[i : i + 1] for x in inputs)) for i in range(len(inputs[0])))
    each = (torch.autograd.grad(x, trained(model), materialize_grads=True) for x in losses)
    return torch.stack([torch.cat([g.flatten() for g in grads]) for grads in each])


def clipped(rows, bound):
    return (bound / rows.norm(dim=1)).clamp(max=1) @ rows


def check(model, *inputs, loss=cross_entropy, **options):
    """Twice, since a function whose examples have disagreed starts in another way."""
    rows, seen = rows_of(model, loss, *inputs), []
    bound = rows.norm(dim=1).mean().item()
    per_example(model, bound, observe=seen.append, **options)
    for _ in range(2):
        model.zero_grad()
        loss(model, *inputs).backward()
        assert_close(accumulated(model), clipped(rows, bound))
        assert_close(seen.pop().gram().to(rows), rows @ rows.T)


def errors_of(*calls):
    messages = []
    for call in calls:
        with pytest.raises((AttributeError, RuntimeError, TypeError, ValueError)) as caught:
            call()
        messages.append(str(caught.value))
    return "\n".join(messages)


class Wrapped(nn.Module):
    def __init__(self, func, **children):
        super().__init__()
        self.func, self.net = func, mlp()
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, *args, **kwargs):
        return self.func(self, *args, **kwargs)


@pytest.mark.parametrize("count", [1, 2, 9])
def test_an_ordinary_loop(count, each_way):
    check(mlp(), *batch(count))


def test_a_summed_loss():
    def loss(model, x, y):
        return F.cross_entropy(model(x), y, reduction="sum")

    check(mlp(), *batch(), loss=loss, loss_reduction="sum")


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_its_own_loss_in_a_dataclass_from_keywords(reduction):
    @dataclasses.dataclass
    class Output:
        loss: torch.Tensor
        logits: torch.Tensor
        right: torch.Tensor
        note: str = "kept"

    def forward(self, x, *, labels, shift, scale):
        logits = (self.net(x) + shift) * scale
        loss = F.cross_entropy(logits, labels, reduction=reduction)
        return Output(loss, logits, (logits.argmax(1) == labels).sum())

    def call(model, x, y):
        return model(x, labels=y, shift=shift, scale=torch.tensor(2.0))

    model, (x, y), shift, seen = Wrapped(forward), batch(), torch.randn(1, 3), []
    want = call(model, x, y)
    check(model, x, y, loss=lambda *args: call(*args).loss, loss_reduction=reduction)
    got = call(per_example(model, observe=seen.append, loss_reduction=reduction), x, y)
    assert_close((got.loss, got.logits, got.right), (want.loss, want.logits, want.right))
    got.loss.backward()
    assert got.note == "kept" and not got.right.requires_grad
    assert_close(seen[0].losses, F.cross_entropy(want.logits, y, reduction="none"))


def test_without_a_bound_training_is_unchanged():
    model = Wrapped(lambda self, x: self.net(x), unused=nn.Linear(2, 2))
    plain, seen, (x, y) = copy.deepcopy(model), [], batch()
    rows = rows_of(model.net, cross_entropy, x, y)
    for each in (per_example(model, observe=seen.append), plain):
        (cross_entropy(each, x, y) + each.net[0].weight.square().sum()).backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])
    (grads,) = seen

    def flat(tree, start=0):
        return torch.cat([x.flatten(start) for name, x in tree.items() if "net" in name], -1)

    assert_close(flat(grads.dense(), 1), rows)
    assert_close((flat(grads.sum()), flat(grads.square_sum())), (rows.sum(0), rows.square().sum(0)))
    assert_close((grads.norms(), grads.dot(grads.sum())), (rows.norm(dim=1), rows @ rows.sum(0)))


def test_batches_accumulate_and_an_empty_one_adds_zeros():
    model, batches, seen = mlp(), [batch(0), batch(5), batch(0), batch(2)], []
    model[0].bias.requires_grad_(False)
    rows = torch.cat([rows_of(model, cross_entropy, *each) for each in batches[1::2]])
    per_example(model, 0.5, observe=seen.append)
    for x, y in batches:
        cross_entropy(model, x, y).backward()
        assert accumulated(model).isfinite().all()
    assert_close(accumulated(model), clipped(rows, 0.5))
    assert [len(x.norms()) for x in seen] == [0, 5, 0, 2] and model[0].bias.grad is None


def test_a_bound_for_each_parameter_and_one_that_changes():
    model, (x, y), bound = nn.Linear(4, 3).double(), batch(), torch.tensor(9.0)
    weight, bias = rows_of(model, cross_entropy, x, y).split([12, 3], 1)
    per_example(model, {"weight": bound, "bias": 0.2})
    bound.fill_(0.1)
    cross_entropy(model, x, y).backward()
    assert_close(accumulated(model), torch.cat([clipped(weight, bound), clipped(bias, 0.2)]))


def test_tied_weights_and_padded_rows_build_no_gradient(monkeypatch):
    def forward(self, ids):
        mask = (ids != 0)[..., None]
        return F.linear((self.table(ids) * mask).sum(1) / mask.sum(1), self.head.weight)

    model = Wrapped(forward, table=nn.Embedding(50, 32, 0), head=nn.Linear(32, 50, bias=False))
    model.head.weight = model.table.weight
    ids = torch.randint(1, 50, (6, 4)) * (torch.arange(4) < torch.randint(1, 5, (6, 1)))
    monkeypatch.delattr(Factored, "build")
    check(model.double(), ids, torch.randint(50, (6,)))


def branching(self, x):
    return self.net(x) if x[0, 0] > 0 else self.other(x).sin()


def regrouping(self, x):
    seen = set()
    if x[0, 0] > 0:
        seen.add(1)
    return self.net(x) * (1 + len(seen))


def by_numpy(self, x):
    return self.net(x) * float(x.detach().cpu().numpy().max())


def normalized(self, x):
    hidden = self.net(x) * (x[:, :1] > 0)
    length = hidden.square().sum().sqrt()
    return hidden / length if length > 0 else hidden


def mixing(self, x):
    return self.net(x - x.mean(0) / 2)


def checkpointed(self, x):
    return checkpoint(self.net, x, use_reentrant=False)


def reentrant(self, x):
    return checkpoint(self.net[1:], self.net[0](x), use_reentrant=True)


def recurrent(self, x):
    return self.cell(x[..., None])[0][:, -1]


@pytest.mark.parametrize(
    "forward",
    [branching, regrouping, by_numpy, normalized, mixing, checkpointed, reentrant, recurrent],
)
@pytest.mark.parametrize("tracks_input", [False, True])
def test_any_forward(forward, tracks_input, may_loop):
    model = Wrapped(forward, other=mlp(), cell=nn.LSTM(1, 3, batch_first=True).double())
    x, y = batch(16)
    x.requires_grad_(tracks_input)
    if tracks_input:
        losses = [cross_entropy(model, x[i : i + 1], y[i : i + 1]) for i in range(16)]
        want = torch.autograd.backward(sum(losses) / 16) or x.grad.clone()
        x.grad = None
    if forward is reentrant:
        # torch's own refuses `autograd.grad`.
        model.func = lambda self, x: self.net(x)
        rows, model.func = rows_of(model, cross_entropy, x, y), forward
        model.zero_grad()
        cross_entropy(per_example(model, 0.5), x, y).backward()
        return assert_close(accumulated(model), clipped(rows, 0.5))
    check(model, x, y)
    if tracks_input:
        assert_close(x.grad, 2 * want)


def test_what_is_outside_gets_its_ordinary_gradient():
    def gradients(prepare):
        captured, shared, before = (x.clone().requires_grad_() for x in outside)
        own = Wrapped(lambda self, x, shift: self.net(x) * captured + shift)
        own.net = copy.deepcopy(net)
        F.cross_entropy(prepare(own)(x * before, shared), y).backward()
        return captured.grad, shared.grad, before.grad

    net, (x, y), outside = mlp(), batch(), [torch.randn(n).double() for n in (3, 3, 4)]
    want = gradients(lambda model: model)
    assert_close(gradients(lambda model: per_example(model, 0.1, in_dims=(0, None))), want)


def test_a_pass_for_the_input_alone_clips_nothing():
    model, (x, y), seen = mlp(), batch(), []
    rows = rows_of(model, cross_entropy, x.requires_grad_(), y)
    want = torch.autograd.grad(cross_entropy(model, x, y), x)
    loss = cross_entropy(per_example(model, 0.5, observe=seen.append), x, y)
    assert_close(torch.autograd.grad(loss, x, retain_graph=True), want)
    assert not seen
    loss.backward()
    assert_close(accumulated(model), clipped(rows, 0.5))


def test_rows_along_another_dimension_and_a_shared_mask():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0).double()
    x, mask = torch.randn(5, 5, 8).double(), torch.ones(5, 5).triu(1).bool()

    def loss(model, rows):
        return model(rows.transpose(0, 1), src_mask=mask).sin().sum((0, 2)).mean()

    want = layer(x, mask)
    check(layer, x, loss=loss, in_dims={"src": 1, "src_mask": None})
    assert_close(layer(x, mask), want)


@pytest.mark.parametrize("own_loss", [False, True])
def test_a_squeeze_of_every_dimension(own_loss):
    def forward(self, x, y):
        guess = self.net(x)[:, :1].squeeze().sigmoid()
        return F.mse_loss(guess, y.squeeze()) if own_loss else guess

    def loss(model, x, y):
        return model(x, y) if own_loss else (model(x, y) - y).square().mean()

    check(Wrapped(forward), batch()[0], torch.rand(6).double(), loss=loss)


def test_an_output_that_cannot_be_joined_raises_only_if_it_is_used(may_loop):
    def forward(self, x):
        output = self.net(x)
        return output, output.T, self.net[0].bias, output.sum().item()

    model, (x, y) = Wrapped(forward), batch()
    check(model, x, y, loss=lambda model, x, y: F.cross_entropy(model(x)[0], y))
    _, transposed, bias, number = model(x)
    assert_expected_inline(
        errors_of(lambda: transposed.shape, lambda: torch.cat([x[0], bias]), lambda: 1 + number),
        """\
per_example: for a batch of one, output[1] has shape [3, 1], with no row in dimension 0. Return it with its batch there, and give squeeze() a dimension.
per_example: for a batch of one, output[2] has shape [24], with no row in dimension 0. Return it with its batch there, and give squeeze() a dimension.
per_example: output[3] differs between the rows. Return it as a tensor.""",
    )


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_the_state_of_one_recurrent_layer_is_not_joined_along_its_layers(kind):
    def forward(self, x, flips):
        output, state = self.net(x)
        state = state[0] if kind is nn.LSTM else state
        return output, state.transpose(0, 1) if flips else state

    model, x = Wrapped(forward), torch.randn(5, 6, 3)
    model.net = kind(3, 4, batch_first=True)
    want = model(x, True)
    assert_close(per_example(model)(x, True), want)
    assert_expected_inline(
        errors_of(lambda: model(x, False)[1][-1]),
        """per_example: for a batch of one, an output of shape [1, 1, 4] is stacked along dimension 0, as the state of an RNN is, so its row may be in another. Transpose it in forward.""",
    )


def test_a_first_layer_may_write_to_an_input_that_requires_grad():
    def gradient(prepare):
        source = x.clone().requires_grad_()
        cross_entropy(prepare(copy.deepcopy(model)), source * 1, y).backward()
        return source.grad

    model, (x, y) = nn.Sequential(nn.ReLU(inplace=True), mlp()), batch()
    assert_close(gradient(per_example), gradient(lambda model: model))


def test_a_hook_on_a_parameter_gets_the_clipped_sum():
    model, (x, y) = mlp(), batch()
    rows = rows_of(model, cross_entropy, x, y)
    for parameter in model.parameters():
        parameter.register_hook(torch.neg)
    cross_entropy(per_example(model, 0.5), x, y).backward()
    assert_close(accumulated(model), -clipped(rows, 0.5))


def test_a_loss_that_is_kept_holds_no_batch():
    model, (x, y) = per_example(Wrapped(lambda self, x: (self.net(x), Wrapped(None))), 1), batch()
    output, extra = model(x)
    (loss := F.cross_entropy(output, y)).backward()
    kept = weakref.ref(x.untyped_storage()), weakref.ref(extra)
    del x, extra
    assert [x() for x in kept] == [None, None] and loss.grad_fn


def test_an_output_may_be_written():
    def loss(model, x, y):
        output = model(x)
        return F.cross_entropy(output.div_(3) if "forward" in vars(model) else output / 3, y)

    check(nn.Sequential(mlp(), nn.Tanh()), *batch(), loss=loss)


def test_dropout_differs_between_the_rows():
    model = per_example(nn.Sequential(nn.Linear(4, 64), nn.Dropout()), 1.0)
    assert len(model(torch.ones(8, 4)).unique(dim=0)) == 8


@pytest.mark.parametrize("region", [torch.autocast, torchext.autocast])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_with_a_scaler(region, dtype):
    model, (x, y), scaler, seen = mlp().float(), batch(), torch.amp.GradScaler(DEVICE, 256.0), []
    rows = rows_of(model, cross_entropy, x.float(), y)
    per_example(model, 0.5, scaler=scaler, observe=seen.append)
    with region(DEVICE, dtype):
        loss = cross_entropy(model, x.float(), y)
    scaler.scale(loss).backward()
    scaler.unscale_(torch.optim.SGD(model.parameters()))
    # The layers round their results to `dtype`.
    close = {"rtol": 4 * torch.finfo(dtype).eps, "atol": torch.finfo(dtype).eps}
    assert_close(
        (accumulated(model), seen[0].norms()), (clipped(rows, 0.5), rows.norm(dim=1)), **close
    )


def test_a_scaler_skips_a_step_that_overflows():
    model, (x, y), scaler = mlp().float(), batch(), torch.amp.GradScaler(DEVICE, 2.0**17)
    before, optimizer = copy.deepcopy(model.state_dict()), torch.optim.SGD(model.parameters())
    with torch.autocast(DEVICE, torch.float16):
        loss = cross_entropy(per_example(model, 0.5, scaler=scaler), 100 * x.float(), y)
    scaler.scale(loss).backward()
    scaler.step(optimizer), scaler.update()
    assert scaler.get_scale() == 2**16
    assert_close(model.state_dict(), before)


@pytest.mark.parametrize("order", [1, -1])
def test_with_mixed_precision(order):
    model, (x, y) = mlp().float(), batch()
    want = clipped(rows_of(model, cross_entropy, x.float(), y), 0.5)
    for change in [torchext.amp.mixed_precision, lambda model: per_example(model, 0.5)][::order]:
        change(model)
    cross_entropy(model, x.float(), y).backward()
    assert_close(accumulated(model), want, rtol=0.03, atol=0.01)  # The layers are in bfloat16.


def test_the_module_stays_what_it_was():
    model, (x, y), calls = (
        nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)).double().eval(),
        batch(),
        [],
    )
    plain, signature = copy.deepcopy(model), inspect.signature(model.forward)
    assert per_example(model, 1.0) is model and inspect.signature(model.forward) == signature
    for each in (model, model[0]):
        each.register_forward_hook(lambda *_: calls.append(1))
    cross_entropy(model, x, y).backward()
    assert len(calls) == 2
    with torch.no_grad():
        assert model.train()(x).equal(plain.train()(x))
    assert_close(model.state_dict(), plain.state_dict())


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), saved_and_loaded]
)
def test_a_copy_clips_too(duplicate):
    model, (x, y) = mlp(), batch()
    rows = rows_of(model, cross_entropy, x, y)
    cross_entropy(twin := duplicate(per_example(model, 0.5)), x, y).backward()
    assert_close(accumulated(twin), clipped(rows, 0.5))
    assert model[0].weight.grad is None


def test_a_second_call_replaces_the_settings():
    model, (x, y) = mlp(), batch()
    rows = rows_of(model, cross_entropy, x, y)
    per_example(per_example(model, 0.5))
    (cross_entropy(model, x, y) + cross_entropy(model, x, y)).backward()
    assert_close(accumulated(model), 2 * rows.mean(0))


def test_compiled_and_transformed():
    model, (x, y) = mlp(), batch()
    rows, params = rows_of(model, cross_entropy, x, y), dict(model.named_parameters())
    cross_entropy(torch.compile(per_example(model, 0.5), backend="eager"), x, y).backward()
    assert_close(accumulated(model), clipped(rows, 0.5))
    slopes = torchext.grad(lambda p: F.cross_entropy(torchext.functional_call(model, p, x), y))(
        params
    )
    assert_close(torch.cat([g.flatten() for g in slopes.values()]), rows.mean(0))


@pytest.mark.parametrize("has_backward", [False, True])
def test_a_call_leaves_nothing_for_the_collector(has_backward):
    model, (x, y), kept = mlp(), batch(), []
    model[1].register_forward_hook(lambda _, __, output: kept.append(weakref.ref(output)))
    gc.disable()
    try:
        loss = cross_entropy(per_example(model, 0.5), x, y)
        loss = loss.backward() or loss if has_backward else None
        assert kept[0]() is None
    finally:
        gc.enable()


def test_what_would_break_the_bound(may_loop):
    (x, y), model = batch(), per_example(mlp(), 0.01)

    def twice():
        (loss := cross_entropy(model, x, y)).backward(retain_graph=True)
        loss.backward()

    def assigning(self, x):
        self.mean = x.mean(0)
        return self.net(x)

    def writing(self, x):
        self.mean.fill_(x.mean().item())
        return self.net(x)

    def unfrozen():
        layer = per_example(nn.Linear(4, 2).requires_grad_(False), 1)
        copy.deepcopy(layer).requires_grad_().bias.sum().backward()

    def in_checkpoint():
        return checkpoint(model, x.clone().requires_grad_(), use_reentrant=True).sum()

    stateful, written = Wrapped(assigning), Wrapped(writing)
    written.register_buffer("mean", torch.zeros(4))
    hooked = nn.utils.prune.identity(nn.Linear(4, 2).double(), "weight")
    stateful.register_buffer("mean", torch.zeros(4))
    assert_expected_inline(
        errors_of(
            lambda: (cross_entropy(model, x, y) + cross_entropy(model, x + 1, y)).backward(),
            twice,
            lambda: (cross_entropy(model, x, y) + model[2].bias.sum()).backward(),
            lambda: model(x * model[0].weight[0]).sum().backward(),
            lambda: model[0](x).sum().backward(inputs=model[0].bias),
            lambda: per_example(nn.Sequential(nn.BatchNorm1d(4)), 1)(torch.ones(3, 4, 2)),
            lambda: per_example(stateful, 1)(x),
            lambda: per_example(written, 1)(x),
            unfrozen,
            lambda: (in_checkpoint() + in_checkpoint()).backward(),
            lambda: per_example(hooked, 1)(x),
            lambda: per_example(stateful, 1)(x, count=y.count_nonzero()),
            lambda: per_example(mlp().bfloat16(), 1)(x.bfloat16()),
        ),
        """\
per_example: one loss has two calls of the module, so one example could move `.grad` by more than max_norm. Make one call, whose forward takes both inputs.
per_example: a second backward pass goes through one call, so one example could move `.grad` by more than max_norm. Add the losses up first.
per_example: a gradient reaches 2.bias other than through one call of the module, so one example could move `.grad` by more than max_norm. Use it only inside forward, and leave weight decay to the optimizer.
per_example: a gradient reaches 0.weight other than through one call of the module, so one example could move `.grad` by more than max_norm. Use it only inside forward, and leave weight decay to the optimizer.
per_example: a gradient reaches 0.bias other than through one call of the module, so one example could move `.grad` by more than max_norm. Use it only inside forward, and leave weight decay to the optimizer.
per_example: 0 updates running statistics, through which one example would reach the others. Use GroupNorm, or call its eval().
per_example: the module sets its buffer mean from its batch, through which one example would reach the others. Update it outside forward.
per_example: the module sets its buffer mean from its batch, through which one example would reach the others. Update it outside forward.
per_example: a gradient reaches bias other than through one call of the module, so one example could move `.grad` by more than max_norm. Use it only inside forward, and leave weight decay to the optimizer.
per_example: one loss has two calls of the module, so one example could move `.grad` by more than max_norm. Make one call, whose forward takes both inputs.
per_example: forward uses weight_orig through another reference, or a tensor that was computed from it beforehand, as by the module's own hook. Read it from the module in forward, or wrap that module in an nn.Sequential.
per_example: count is an integer with no rows, and may be a count over the batch. Leave it out, or if it does not depend on the examples, pass in_dims={'count': None}.
per_example: 0.weight is torch.bfloat16, to which its clipped sum would be rounded, so one example could move `.grad` by more than max_norm. Keep trainable parameters in float32, and use autocast.""",
    )
    assert not stateful.mean.any()


def test_bad_arguments():
    x, y = batch()

    def written():
        loss = cross_entropy(model := per_example(mlp()), x, y)
        model[0].weight.detach().mul_(2)
        loss.backward()

    def freed():
        output = per_example(mlp())(x).sum()
        output.backward(), output.backward()

    two = Wrapped(lambda self, x, mask: self.net(x))
    assert_expected_inline(
        errors_of(
            lambda: per_example("model"),
            lambda: per_example(mlp(), 0),
            lambda: per_example(mlp(), {"weight": 1})(x),
            lambda: per_example(mlp(), observe=[]),
            lambda: per_example(mlp(), loss_reduction="none"),
            lambda: per_example(mlp(), scaler=2.0),
            lambda: per_example(mlp(), in_dims="0"),
            lambda: per_example(mlp(), in_dims={"x": 0}),
            lambda: per_example(mlp(), in_dims=2)(x),
            lambda: per_example(mlp(), in_dims=(None,))(x),
            lambda: per_example(two)(x, mask=torch.ones(4, 4)),
            lambda: per_example(two)(x[:1], mask=torch.ones(4, 4)),
            lambda: per_example(two)(x, mask=[1] * 6),
            lambda: per_example(mlp(), in_dims=(0, 0)),
            lambda: per_example(nn.LazyLinear(2), 1).forward(x),
            lambda: per_example(mlp())(x).sum().backward(create_graph=True),
            written,
            freed,
        ),
        """\
per_example: module must be a torch.nn.Module, not 'model'
per_example: max_norm must be a positive number, not 0
per_example: max_norm must be one bound, or have the structure of the parameters. It lacks ['0.weight'], ['0.bias'], ['2.weight'] and 1 more.
per_example: observe must be a function or None, but is of type list
per_example: loss_reduction must be one of "mean", "sum", not 'none'
per_example: scaler must be a torch.amp.GradScaler or None, but is of type float
per_example: in_dims must be an int, a tuple for the positional arguments, or a dict by their names, with an int or None for each. It is '0'.
per_example: in_dims has 'x', but forward takes only input
per_example: input is a float64 tensor of shape [6, 4], and cannot be cut into rows along dimension 2. Pad it, or give it another entry in in_dims.
per_example: no argument has rows. Pass the batch as a tensor, or in a container of tensors, and not under None in in_dims.
per_example: mask has 4 rows, and args[0] has 6. For one that all rows share, pass in_dims={'its_name': None}.
per_example: mask has 4 rows, and args[0] has 1. For one that all rows share, pass in_dims={'its_name': None}.
per_example: mask has an entry for each row, but is no tensor. Make it one, or if it does not depend on the examples, pass in_dims={'mask': None}.
per_example: in_dims has 2 entries, but forward takes only input
per_example: weight has no shape yet. Call the module once under torch.no_grad().
per_example: a backward pass with create_graph=True is not possible. For a penalty on a gradient, take it with torchext.grad inside forward.
per_example: a parameter or an argument has been written to since the forward pass. Call backward() first.
per_example: a backward pass has already freed this call's graph. Pass retain_graph=True to the first.""",
    )
