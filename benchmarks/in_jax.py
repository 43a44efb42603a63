"""Some workloads in jitted JAX, as a further contender where it is installed."""

import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from harness import Run
from torch import Tensor
from torch.utils._pytree import tree_map

if INSTALLED := importlib.util.find_spec("jax") is not None:
    import jax
    import jax.numpy as jnp
    from jax import lax

    jax.config.update("jax_enable_x64", True)


def contender(func: Callable[..., Any], in_axes: Any, *args: Any) -> dict[str, Run]:
    """`func` is one example's function. The results are shared with torch, and not copied."""
    if not INSTALLED:
        return {}
    given = tree_map(lambda x: jnp.from_dlpack(x.detach().contiguous()), args)
    jitted = jax.jit(jax.vmap(func, in_axes))
    return {"JAX": lambda: tree_map(torch.from_dlpack, jax.block_until_ready(jitted(*given)))}


def _linear(p: Any, name: str, x: Any) -> Any:
    return x @ p[f"{name}.weight"].T + p[f"{name}.bias"]


def mlp(p: Any, x: Any, activation: str = "relu") -> Any:
    *hidden, last = range(0, len(p), 2)
    for i in hidden:
        x = getattr(jax.nn, activation)(_linear(p, str(i), x))
    return _linear(p, str(last), x)


def encoder(p: Any, x: Any, heads: int = 4) -> Any:
    def normed(name: str, x: Any) -> Any:
        return jax.nn.standardize(x, epsilon=1e-5) * p[f"{name}.weight"] + p[f"{name}.bias"]

    for at in sorted(name.removesuffix(".norm1.bias") for name in p if "norm1.bias" in name):
        mixed = x @ p[f"{at}.self_attn.in_proj_weight"].T + p[f"{at}.self_attn.in_proj_bias"]
        parts = (part.reshape(len(x), heads, -1) for part in jnp.split(mixed, 3, -1))
        attended = jax.nn.dot_product_attention(*parts).reshape(x.shape)
        x = normed(f"{at}.norm1", x + _linear(p, f"{at}.self_attn.out_proj", attended))
        hidden = jax.nn.relu(_linear(p, f"{at}.linear1", x))
        x = normed(f"{at}.norm2", x + _linear(p, f"{at}.linear2", hidden))
    return _linear(p, "head", x.mean(0))


def per_sample(model: Callable[..., Any], *args: Any) -> dict[str, Run]:
    def gradient(*own: Any) -> Any:
        return jax.grad(lambda p, x, label: -jax.nn.log_softmax(model(p, x))[label])(*own)

    return contender(gradient, (None, 0, 0), *args)


def hessians(params: dict[str, Tensor], points: Tensor) -> dict[str, Run]:
    def hessian(p: Any, x: Any) -> Any:
        return jax.hessian(lambda x: mlp(p, x, "tanh")[0])(x)

    return contender(hessian, (None, 0), params, points)


def fixed_points(weight: Tensor, biases: Tensor) -> dict[str, Run]:
    def solve(weight: Any, bias: Any) -> Any:
        def goes_on(state: Any) -> Any:
            steps, x, new = state
            return (steps < 60) & (jnp.linalg.norm(new - x) >= 1e-7)

        def step(state: Any) -> Any:
            steps, _, new = state
            return steps + 1, new, jnp.tanh(weight @ new + bias)

        return lax.while_loop(goes_on, step, (0, jnp.zeros_like(bias), jnp.tanh(bias)))[1]

    return contender(solve, (None, 0), weight, biases)


def routed_layers(layers: list[tuple[Tensor, ...]], xs: Tensor) -> dict[str, Run]:
    def forward(layers: Any, x: Any) -> Any:
        for gate, *experts in layers:
            sides = (lambda x, expert=expert: jnp.tanh(expert @ x) for expert in experts)
            x = lax.cond(gate @ x > 0, *sides, x)
        return x

    return contender(forward, (None, 0), layers, xs)


def oscillators(starts: Tensor, mus: Tensor) -> dict[str, Run]:
    def integrate(y: Any, mu: Any) -> Any:
        def field(y: Any) -> Any:
            return jnp.stack([y[1], mu * (1 - y[0] * y[0]) * y[1] - y[0]])

        def step(state: Any) -> Any:
            t, h, y = state
            h = jnp.minimum(h, 2 - t)
            euler = y + h * field(y)
            heun = y + h / 2 * (field(y) + field(euler))
            error = jnp.linalg.norm(heun - euler) / 1e-2
            t, y = lax.cond(error <= 1, lambda: (t + h, heun), lambda: (t, y))
            return t, h * jnp.clip(0.9 / jnp.sqrt(error), 0.2, 2), y

        return lax.while_loop(lambda state: state[0] < 2, step, (0.0, 0.1, y))[2]

    return contender(integrate, 0, starts, mus)


def chains(*batches: Tensor) -> dict[str, Run]:
    def step(x: Any, draws: Any) -> Any:
        proposal = x + draws[0]
        accepted = draws[1] < (x @ x - proposal @ proposal) / 2
        return lax.cond(accepted, lambda: proposal, lambda: x), None

    return contender(lambda x, *draws: lax.scan(step, x, draws)[0], 0, *batches)
