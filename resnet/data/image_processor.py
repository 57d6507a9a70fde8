"""How a Hugging Face model's own files say that its images are prepared, as values of our keys."""

from typing import Any, Dict, List, Mapping

from pipestages.base import values
from pipestages.errors import UserError
from pipestages.run.storage import hub
from resnet.data.pictures import FILTERS
from resnet.data.preprocess import WHOLE

FILE = "preprocessor_config.json"
_SQUEEZED_FROM = 384  # From this size on, ConvNext's processor crops nothing.
_COMMON = {"do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True, "image_mean": 0.5, "image_std": 0.5}
_DEFAULTS: Dict[str, Dict[str, Any]] = {
    "ConvNext": {**_COMMON, "size": 384, "resample": 3, "crop_pct": 224 / 256},
    "ViT": {**_COMMON, "size": 224, "resample": 2},
}
_FIXED = {"auto_map": None, "do_resize": True, "pad_size": None}


def processor_settings(source: str) -> Dict[str, Any]:
    """Empty for a model that does not say."""
    stated = (hub.read_json(source, "processor_config.json") or {}).get("image_processor") or hub.read_json(
        source, FILE
    )
    if stated is None:
        return {}
    origin = f"{FILE} of {source}"
    name = str(stated.get("image_processor_type") or stated.get("feature_extractor_type") or "ConvNextImageProcessor")
    kind = next((kind for kind in _DEFAULTS if name.startswith((f"{kind}Image", f"{kind}Feature"))), None)
    if kind is None:
        raise UserError(f"{origin} has the image_processor_type {name}; only ConvNext's and ViT's can be followed.")
    hub.require_values(origin, stated, _FIXED)
    theirs = {**_DEFAULTS[kind], **{key: value for key, value in stated.items() if value is not None}}
    try:
        return {**_geometry(theirs, kind), **_colours(theirs)}
    except UserError as error:
        raise UserError(f"In {origin}, {error}") from None


def _geometry(theirs: Mapping[str, Any], kind: str) -> Dict[str, Any]:
    size = values.checked("size", theirs["size"], _side)
    if _is_on(theirs, "do_center_crop") and values.checked("crop_size", theirs.get("crop_size"), _side) != size:
        raise UserError("do_center_crop asks for a crop_size other than size, which cannot be followed.")
    resample = values.checked("resample", theirs["resample"], values.integer(0, len(FILTERS) - 1))
    crop_pct = WHOLE if kind == "ViT" or size >= _SQUEEZED_FROM else theirs["crop_pct"]
    return {"image_size": size, "crop_pct": crop_pct, "resample": FILTERS[resample]}


def _colours(theirs: Mapping[str, Any]) -> Dict[str, List[float]]:
    factor = values.checked("rescale_factor", theirs["rescale_factor"], values.positive)
    white = 255 * factor if _is_on(theirs, "do_rescale") else 255
    colours = theirs if _is_on(theirs, "do_normalize") else {"image_mean": 0, "image_std": 1}
    numbers = values.list_of(values.number())
    return {
        name: [round(value / white, 12) for value in values.checked(name, colours[name], numbers)]
        for name in ("image_mean", "image_std")
    }


def _is_on(theirs: Mapping[str, Any], name: str) -> bool:
    return values.checked(name, theirs.get(name, False), values.boolean)


def _side(size: Any) -> int:
    sides = list(size.values()) if isinstance(size, dict) else size if isinstance(size, list) else [size]
    distinct = {values.integer(1)(side) for side in sides if side is not None}
    if len(distinct) != 1:
        raise ValueError("expected a square")
    return distinct.pop()
