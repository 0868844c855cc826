"""JSON that conforms to RFC 8259, which has no NaN or infinity."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any


def dump_strict_json(value: object) -> str:
    """Serialize dicts, sequences, dataclasses and arrays. NaN and infinities become null."""
    return json.dumps(_to_json_value(value), indent=2, allow_nan=False)


def _to_json_value(value: Any) -> object:
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, Mapping):
        return {str(key): _to_json_value(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_to_json_value(item) for item in value]
    if dataclasses.is_dataclass(value):
        return {f.name: _to_json_value(getattr(value, f.name)) for f in dataclasses.fields(value)}
    return _to_json_value(value.tolist())
