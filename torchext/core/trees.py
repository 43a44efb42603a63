"""Nested containers of tensors.

The containers are those of torch's pytree registry, plus dataclasses and other mappings. Tuples,
lists and dicts are walked here directly, since flattening is most of the cost of calling a
transform on small tensors.
"""

import contextlib
import dataclasses
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from operator import is_
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Parameter

from torchext._torch import node_type_of, pytree
from torchext.core import errors

# None for a leaf, or else (container type, what else rebuilds it, the children's structures).
Structure = tuple[Any, Any, tuple[Any, ...]] | None

_TENSORS = frozenset((Tensor, Parameter))


class Adapter(NamedTuple):
    """For a library whose containers have a shape of their own, which `vmap` changes."""

    # A container that is in torch's registry in place of one that is not; None for anything else.
    as_registered: Callable[[Any], Any]
    with_rank_changed: Callable[..., Structure]


# An extension point, by the name of the library. It is asked only once that has been imported.
adapters: dict[str, Adapter] = {}
# Another: how to call a node's registered functions, which are the user's code.
call_registered: Callable[..., Any] = lambda function, *args: function(*args)  # noqa: E731


class Mismatch(ValueError):
    """A tree of options does not fit the tree that it describes, at `path`."""

    path = ""


def open_node(tree: Any) -> tuple[Any, Any, Collection[Any]] | None:
    """Its type, its context and its children; None for a leaf."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind, None, tree
    if kind is dict:
        return kind, tuple(tree), tree.values()
    if isinstance(tree, Tensor):
        return None
    registered = node_type_of(tree)
    if registered in pytree.SUPPORTED_NODES:
        children, context = call_registered(pytree.SUPPORTED_NODES[registered].flatten_fn, tree)
        return registered, context, list(children)
    for library, adapter in adapters.items():
        if library in sys.modules and (plain := adapter.as_registered(tree)) is not None:
            return open_node(plain)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        fields = [field.name for field in dataclasses.fields(tree) if hasattr(tree, field.name)]
        names = tuple(dict.fromkeys([*fields, *getattr(tree, "__dict__", ())]))
        return dataclasses.dataclass, (kind, names), [getattr(tree, name) for name in names]
    if isinstance(tree, Mapping) and tensors_in(values := list(tree.values())):
        return Mapping, (kind, tuple(tree)), values
    return None


def close_node(kind: Any, context: Any, children: list[Any]) -> Any:
    if kind is tuple:
        return tuple(children)
    if kind is list:
        return children
    if kind is dict:
        return dict(zip(context, children))
    if kind is dataclasses.dataclass:
        # Without `__init__`, which may check or derive fields as for one example.
        instance = object.__new__(context[0])
        for name, child in zip(context[1], children):
            object.__setattr__(instance, name, child)
        return instance
    if kind is Mapping:
        return _mapping(context[0], dict(zip(context[1], children)))
    return call_registered(pytree.SUPPORTED_NODES[kind].unflatten_fn, children, context)


def _mapping(cls: Any, items: dict[Any, Any]) -> Any:
    with contextlib.suppress(TypeError):
        if (made := cls(items)).keys() == items.keys():
            return made
    raise errors.TypeError(
        f"a {cls.__name__} holds tensors, but {cls.__name__}(a_dict) does not make another. Pass a "
        "dict, or register the class with torch.utils._pytree.register_pytree_node."
    )


def _names(kind: Any, context: Any, count: int) -> list[str] | None:
    """What Python calls each child of a node, or None if only the node's own code knows."""
    if kind is tuple or kind is list:
        return [f"[{i}]" for i in range(count)]
    if kind is dataclasses.dataclass:
        return [f".{name}" for name in context[1]]
    if hasattr(context, "_fields"):
        return [f".{name}" for name in context._fields]
    keys = context[1] if kind is defaultdict or kind is Mapping else context
    mapping = isinstance(kind, type) and issubclass(kind, Mapping)
    if mapping and isinstance(keys, tuple | list) and len(keys) == count:
        return [f"[{key!r}]" for key in keys]
    return None


def _labels(kind: Any, context: Any, count: int) -> list[str]:
    return _names(kind, context, count) or [f"[{i}]" for i in range(count)]


def _flatten(tree: Any, leaves: list[Any]) -> Structure:
    node = None if type(tree) is Tensor else open_node(tree)
    if node is None:
        leaves.append(tree)
        return None
    kind, context, children = node
    if _TENSORS.issuperset(map(type, children)):
        leaves += children
        return kind, context, (None,) * len(children)
    return kind, context, tuple([_flatten(child, leaves) for child in children])


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves)


def _flatten_beside(tree: Any, dims: Any, leaves: list[Any], found: list[Any]) -> Structure:
    if dims is None or type(dims) is int:
        # What is not mapped stays whole, and so reaches the function as the caller's own object.
        if dims is None or type(tree) is Tensor:
            leaves.append(tree)
            found.append(dims)
            return None
        structure = _flatten(tree, leaves)
        found += [dims] * (len(leaves) - len(found))
        return structure
    node, options = open_node(tree), open_node(dims)
    if options is None:
        raise Mismatch(f"is {dims!r}, but must be an int, None, or a container of those")
    if node is None:
        raise Mismatch(f"is a {type(dims).__name__}, but describes a single {type(tree).__name__}")
    children, wanted = list(node[2]), list(options[2])
    keyed = node[0] is not tuple and isinstance(tree, Mapping)
    if keyed != (options[0] is not tuple and isinstance(dims, Mapping)):
        raise Mismatch(f"is a {type(dims).__name__}, but describes a {type(tree).__name__}")
    if keyed:
        if set(tree) != set(dims):
            raise Mismatch(f"has the keys {list(dims)}, but describes the keys {list(tree)}")
        wanted = [dims[key] for key in tree]
    if len(wanted) != len(children):
        raise Mismatch(f"has {len(wanted)} entries, but describes {len(children)}")
    structures = []
    for i, child in enumerate(children):
        try:
            structures.append(_flatten_beside(child, wanted[i], leaves, found))
        except Mismatch as error:
            error.path = _labels(node[0], node[1], len(children))[i] + error.path
            raise
    return node[0], node[1], tuple(structures)


def flatten_beside(tree: Any, dims: Any) -> tuple[list[Any], list[int | None], Structure]:
    """Flattens `tree`, with each leaf's entry of `dims`, where one entry may cover a subtree."""
    if type(dims) is int and type(tree) is tuple and _TENSORS.issuperset(map(type, tree)):
        return list(tree), [dims] * len(tree), (tuple, None, (None,) * len(tree))
    leaves: list[Any] = []
    found: list[int | None] = []
    return leaves, found, _flatten_beside(tree, dims, leaves, found)


def _build(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, context, children = structure
    if not any(children):
        return close_node(kind, context, list(islice(leaves, len(children))))
    return close_node(kind, context, [_build(child, leaves) for child in children])


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    if structure and structure[0] is tuple and not any(structure[2]):
        return tuple(leaves)
    return _build(structure, iter(leaves))


def with_rank_changed(
    change: int, tree: Any, structure: Structure, dims: Sequence[int | None]
) -> Structure:
    """`structure`, for when each leaf has gained (1) or lost (-1) its dimension in `dims`."""
    for library in adapters:
        if library in sys.modules:
            structure = adapters[library].with_rank_changed(change, tree, structure, dims)
    return structure


def are_same(one: Any, other: Any, same_leaf: Callable[[Any, Any], bool] = is_) -> bool:
    """Whether two trees have one structure, and by default the very same leaves."""
    (ours, structure), (theirs, their_structure) = flatten(one), flatten(other)
    return structure == their_structure and all(map(same_leaf, ours, theirs))


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in flatten(tree)[0] if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return unflatten(structure, [function(x) if isinstance(x, Tensor) else x for x in leaves])


def paths(structure: Structure, root: str) -> list[str]:
    """How Python would reach each leaf from `root`."""
    if structure is None:
        return [root]
    kind, context, children = structure
    labels = _labels(kind, context, len(children))
    return [path for label, child in zip(labels, children) for path in paths(child, root + label)]


def difference(wanted: Structure, given: Structure) -> str:
    """A sentence on how `given` departs from `wanted`."""
    ours, theirs = dict.fromkeys(paths(wanted, "")), dict.fromkeys(paths(given, ""))
    for verb, some, rest in (("lacks", ours, theirs), ("also has", theirs, ours)):
        if odd := [path for path in some if path and path not in rest]:
            more = f" and {len(odd) - 3} more" if len(odd) > 3 else ""
            return f"It {verb} {', '.join(odd[:3])}{more}."
    return "It has containers of other kinds."


def _opaque_nodes(structure: Structure, root: str) -> dict[str, Any]:
    if structure is None:
        return {}
    kind, context, children = structure
    found = {root: (kind, context)} if _names(kind, context, len(children)) is None else {}
    for label, child in zip(_labels(kind, context, len(children)), children):
        found |= _opaque_nodes(child, root + label)
    return found


def flatten_like(tree: Any, structure: Structure) -> list[Any] | None:
    """The leaves of `tree` in the order of `structure`, or None if it is built otherwise."""
    leaves, own = flatten(tree)
    if own == structure:
        return leaves
    if _opaque_nodes(own, "") != _opaque_nodes(structure, ""):
        return None  # Their children could be in another order, and nothing would tell.
    # The keys of a dict may come in another order, and a list may stand for a tuple.
    by_path, wanted = dict(zip(paths(own, ""), leaves)), paths(structure, "")
    return [by_path[path] for path in wanted] if set(wanted) == set(by_path) else None
