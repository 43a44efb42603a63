"""What Python does in C and may branch in, as Python that is converted like the user's."""

# The plainest form of each is the cheapest to convert.
# ruff: noqa: SIM110, UP028

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

# The flags by which `match` knows a class.
_SEQUENCE, _MAPPING, _MATCHES_ITSELF = 1 << 5, 1 << 6, 1 << 22


def any_of(items: Iterable[Any], /) -> bool:
    for item in items:
        if item:
            return True
    return False


def all_of(items: Iterable[Any], /) -> bool:
    for item in items:
        if not item:
            return False
    return True


def extreme(items: Iterable[Any], key: Any, beats: Callable[[Any, Any], Any]) -> list[Any]:
    """`min` or `max`, as a list of one item or none. As in Python's, the first of equals wins."""
    is_empty, best, best_key = True, None, None
    for item in items:
        own = item if key is None else key(item)
        if is_empty or beats(own, best_key):
            is_empty, best, best_key = False, item, own
    return [] if is_empty else [best]


def total(items: Iterable[Any], start: Any) -> Any:
    for item in items:
        start = start + item
    return start


def reduce(function: Any, items: Iterable[Any], start: Any) -> Any:
    for item in items:
        start = function(start, item)
    return start


def list_of(items: Iterable[Any]) -> list[Any]:
    return [item for item in items]


def concatenated(a: list[Any], b: list[Any]) -> list[Any]:
    result = list(a)
    result.extend(b)
    return result


def dict_of(source: Any) -> dict[Any, Any]:
    if hasattr(source, "keys"):
        return {key: source[key] for key in source.keys()}  # noqa: SIM118
    return {key: value for key, value in source}


def contains(items: Iterable[Any], wanted: Any) -> bool:
    for item in items:
        if item is wanted or item == wanted:
            return True
    return False


def are_equal(a: Any, b: Any) -> bool:
    """For two lists, or two tuples."""
    if len(a) != len(b):
        return False
    for i in range(len(a)):
        if not (a[i] is b[i] or a[i] == b[i]):
            return False
    return True


def dataclass_eq(a: Any, b: Any) -> Any:
    if a.__class__ is not b.__class__:
        return NotImplemented
    names = [name for name, field in a.__dataclass_fields__.items() if field.compare]
    ours, theirs = ([getattr(x, name, None) for name in names] for x in (a, b))
    if sys.version_info < (3, 13):
        return ours == theirs
    return a is b or all(x == y for x, y in zip(ours, theirs))


# ---- Iterators


def each_of(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        yield item


def by_index(sequence: Any) -> Iterator[Any]:
    for i in itertools.count():
        try:
            item = sequence[i]
        except (IndexError, StopIteration):
            return
        yield item


def by_index_reversed(sequence: Any) -> Iterator[Any]:
    for i in range(len(sequence) - 1, -1, -1):
        yield sequence[i]


def mapped(function: Any, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        yield function(item)


def numbered(items: Iterable[Any], count: int) -> Iterator[tuple[int, Any]]:
    for item in items:
        yield count, item
        count += 1


def filtered(keeps: Any, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        if item if keeps is None else keeps(item):
            yield item


# ---- `operator`


def attrgetter(*paths: str) -> Any:
    def get(owner: Any) -> Any:
        found = tuple([reduce(getattr, path.split("."), owner) for path in paths])
        return found if len(paths) > 1 else found[0]

    return get


def itemgetter(*keys: Any) -> Any:
    return lambda owner: tuple([owner[key] for key in keys]) if len(keys) > 1 else owner[keys[0]]


def methodcaller(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return lambda owner: getattr(owner, name)(*args, **kwargs)


# ---- Patterns. Each returns a subject for every pattern inside it, or else None.


def match_sequence(subject: Any, is_used: tuple[bool, ...], star: int | None) -> Any:
    if not type(subject).__flags__ & _SEQUENCE:
        return None
    count = len(is_used)
    if star is None and len(subject) != count:
        return None
    if star is not None and count > 1 and len(subject) < count - 1:
        return None
    if not any(is_used):
        return is_used
    if star is None:
        return tuple(subject)
    after = count - star - 1
    if is_used[star]:
        items = list(subject)
        return (*items[:star], items[star : len(items) - after], *items[len(items) - after :])
    places = [i if i < star else len(subject) - count + i for i in range(count)]
    return tuple([subject[place] if used else None for place, used in zip(places, is_used)])


def match_mapping(subject: Any, keys: tuple[Any, ...], wants_rest: bool) -> Any:
    if not type(subject).__flags__ & _MAPPING or (keys and len(subject) < len(keys)):
        return None
    missing, values = object(), []
    for i, key in enumerate(keys):
        if key in keys[:i]:
            raise ValueError(f"mapping pattern checks duplicate key ({key!r})")
        if (value := subject.get(key, missing)) is missing:
            return None
        values.append(value)
    rest = {key: x for key, x in dict(subject).items() if key not in keys} if wants_rest else None
    return (*values, rest)


def match_class(subject: Any, kind: Any, count: int, keywords: tuple[str, ...]) -> Any:
    if not isinstance(kind, type):
        raise TypeError("called match pattern must be a class")
    if not isinstance(subject, kind):
        return None
    has_names = not count or hasattr(kind, "__match_args__")
    names: Any = kind.__match_args__ if count and has_names else ()  # type: ignore[attr-defined]
    if type(names) is not tuple:
        raise TypeError(f"{kind.__name__}.__match_args__ must be a tuple")
    values = [subject] if not has_names and kind.__flags__ & _MATCHES_ITSELF else []
    if count > len(names) + len(values):
        raise TypeError(
            f"{kind.__name__}() accepts too few positional sub-patterns ({count} given)"
        )
    names, missing = names[:count] + keywords, object()
    for i, name in enumerate(names):
        if type(name) is not str or name in names[:i]:
            raise TypeError(f"{kind.__name__}() got a bad or repeated sub-pattern for {name!r}")
        if (value := getattr(subject, name, missing)) is missing:
            return None
        values.append(value)
    return tuple(values)
