"""Lazy inputs. A transform hands the function a new stand-in, which wraps at first use."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from torchext.core import trees
from torchext.lazy import Lazy, realize_all


def map_lazily(stand_in: Lazy[Any], change: Callable[[Any], Any]) -> Lazy[Any]:
    """A stand-in for the value of `stand_in`, with `change` applied to each of its leaves."""

    def build() -> Any:
        leaves, structure = trees.flatten(realize_all(stand_in))
        return trees.unflatten(structure, map(change, leaves))

    return Lazy(build, source=stand_in.source)


def map_leaf(leaf: Any, change: Callable[[Tensor], Any]) -> Any:
    return map_lazily(leaf, change) if type(leaf) is Lazy else change(leaf)


def built(tree: Any) -> Any:
    """For results, and for inputs whose shapes the results need."""
    has_any = any(type(leaf) is Lazy for leaf in trees.flatten(tree)[0])
    return realize_all(tree) if has_any else tree
