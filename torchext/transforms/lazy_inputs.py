"""Lazy inputs. A transform hands the function a new `Lazy`, which wraps at first use."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from torchext.core import trees
from torchext.lazy import Lazy, realize_all


def map_lazily(lazy: Lazy[Any], change: Callable[[Any], Any]) -> Lazy[Any]:
    """A `Lazy` for the value of `lazy`, with `change` applied to each of its leaves."""

    def build() -> Any:
        leaves, structure = trees.flatten(realize_all(lazy))
        return trees.unflatten(structure, map(change, leaves))

    return Lazy(build, source=lazy.source)


def map_leaf(leaf: Any, change: Callable[[Tensor], Any]) -> Any:
    return map_lazily(leaf, change) if type(leaf) is Lazy else change(leaf)


def built(tree: Any) -> Any:
    """`realize_all`, but quick for a tree with no `Lazy` in it."""
    has_any = any(type(leaf) is Lazy for leaf in trees.flatten(tree)[0])
    return realize_all(tree) if has_any else tree
