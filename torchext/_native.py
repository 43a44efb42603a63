"""The compiled extension, as `C`, with each layer's dispatch keys claimed."""

from typing import TYPE_CHECKING

from torchext import _call_site
from torchext.build import load

if TYPE_CHECKING:
    from torchext import _C as C
else:
    C = load()

C.connect_core(_call_site.find, _call_site.warn_at)

_refusals: dict[str, str] = {}
for _layer in ("transforms", "autocast", "fallback"):
    try:
        getattr(C, f"install_{_layer}")()
    except RuntimeError as error:
        _refusals[_layer] = str(error)


def require(layer: str) -> None:
    """Raises if another library held one of the layer's keys when we loaded."""
    if layer in _refusals:
        raise RuntimeError(_refusals[layer])
