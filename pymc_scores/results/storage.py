"""The stored form of a result: a DataTree of plain numeric arrays that any xarray backend can write.

Users' names and labels may hold slashes, mixed types or time zones, which NetCDF and Zarr treat differently. So the
arrays are stored as "array_0", "array_1" and so on, and one JSON attribute holds their real names, dims and any labels
that are not numbers. A checksum over both shows whether a file was damaged.
"""

import hashlib
import json
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any, ClassVar, Self
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import xarray as xr

from pymc_scores.errors import ScoreError

# The versions differ only in how a Selection is stored, and an older one is converted when it is opened.
FORMAT_VERSION = 3


@dataclass(frozen=True, eq=False, repr=False)
class Stored:
    """The base class of results that consist only of datasets and attributes, and so can all be stored in one way."""

    _KIND: ClassVar[str]  # Each subclass gives the name under which it is stored.

    _datasets: dict[str, xr.Dataset]
    _attrs: dict[str, Any]

    @property
    def warnings(self) -> tuple[str, ...]:
        """The text of each ScoreWarning that bears on this result."""
        return tuple(self._attrs["warnings"])

    @property
    def notes(self) -> tuple[str, ...]:
        """Remarks that are only for information, such as that a check could not be made."""
        return tuple(self._attrs.get("notes", ()))

    def to_datatree(self) -> xr.DataTree:
        """The whole result, in a form that xarray writes to NetCDF or Zarr."""
        return pack(self._KIND, self._datasets, self._attrs)

    @classmethod
    def from_datatree(cls, tree: xr.DataTree) -> Self:
        """The inverse of `to_datatree`. `tree` may also be a parent of one stored result."""
        return cls(*unpack(tree, cls._KIND))


def pack(kind: str, groups: dict[str, xr.Dataset], attrs: dict[str, Any]) -> xr.DataTree:
    """A DataTree that holds some named datasets, and attributes that JSON can hold. `kind` names the result's class."""
    arrays: dict[str, xr.Variable] = {}

    def store(variable: xr.Variable) -> dict[str, Any]:
        """The variable's entry in the JSON. Numbers are added to `arrays`, and other values go into the entry."""
        # A dtype of pandas is stored as "object", and pandas infers it again when the labels are loaded.
        dtype = variable.dtype.str if isinstance(variable.dtype, np.dtype) else "|O"
        entry: dict[str, Any] = {"dims": list(variable.dims), "dtype": dtype}
        if variable.dtype.kind not in "biuf":
            if variable.ndim == 0:
                return entry | {"label": encode(variable.values.item())}
            return entry | {"labels": [encode(label) for label in variable.to_index()]}
        key = f"array_{len(arrays)}"
        values = variable.values.astype(float if variable.dtype.kind == "f" else np.int64)
        arrays[key] = xr.Variable([f"{key}_dim_{axis}" for axis in range(values.ndim)], values)
        return entry | {"array": key}

    layout = {}
    for group, dataset in groups.items():
        layout[group] = {
            "data_vars": [[name, store(array.variable)] for name, array in dataset.data_vars.items()],
            "coords": [[name, store(array.variable)] for name, array in dataset.coords.items()],
        }
    contents = json.dumps({"attrs": attrs, "groups": layout}, default=lambda value: value.tolist())
    root_attrs = {
        "pymc_scores_format": FORMAT_VERSION,
        "pymc_scores_type": kind,
        "contents": contents,
        "checksum": _checksum(contents, arrays),
    }
    return xr.DataTree(xr.Dataset(arrays, attrs=root_attrs))


def unpack(tree: xr.DataTree, kind: str) -> tuple[dict[str, xr.Dataset], dict[str, Any]]:
    """The datasets and attributes that `pack` stored. `tree` may also be a parent, such as an idata, of one result."""
    contents, arrays = _verified(_find(tree, kind), kind)

    def load(entry: dict[str, Any]) -> tuple[list[str], Any]:
        """One variable's dims and values, from its entry in the JSON."""
        if "array" in entry:
            return entry["dims"], arrays[entry["array"]].values.astype(entry["dtype"])
        if "label" in entry:
            return entry["dims"], np.array(decode(entry["label"]), entry["dtype"])
        labels = pd.Index([decode(label) for label in entry["labels"]], tupleize_cols=False)
        values = labels if entry["dtype"] == "|O" else labels.to_numpy().astype(entry["dtype"])
        return entry["dims"], values

    stored = json.loads(contents)
    groups = {}
    for group, layout in stored["groups"].items():
        data_vars = {name: load(entry) for name, entry in layout["data_vars"]}
        coords = {name: load(entry) for name, entry in layout["coords"]}
        groups[group] = xr.Dataset(data_vars, coords)
    return groups, stored["attrs"]


def _verified(node: xr.DataTree, kind: str) -> tuple[str, dict[str, xr.Variable]]:
    """The JSON text and the arrays of a stored result, once its format version and its checksum have been checked."""
    version = node.attrs.get("pymc_scores_format")
    if isinstance(version, int | np.integer) and version > FORMAT_VERSION:
        raise ScoreError(
            f"This {kind} has format version {version}, and this release of pymc_scores reads versions up to "
            f"{FORMAT_VERSION}. Upgrade pymc_scores."
        )
    damaged = ScoreError(
        f"This stored {kind} is damaged: it no longer matches its checksum. Restore the file from a copy, "
        "or compute the result again."
    )
    try:
        arrays = {str(name): array.variable.load() for name, array in node.data_vars.items()}
    except (OSError, RuntimeError, ValueError) as error:
        raise damaged from error
    contents = str(node.attrs.get("contents"))
    if version not in range(1, FORMAT_VERSION + 1) or node.attrs.get("checksum") != _checksum(contents, arrays):
        raise damaged
    return contents, arrays


def _find(tree: xr.DataTree, kind: str) -> xr.DataTree:
    """The one node of the tree that holds a stored result of this kind."""
    if not isinstance(tree, xr.DataTree):
        raise ScoreError(f"Expected a DataTree, got {type(tree).__name__}. Open a file with xarray.open_datatree.")
    found = [node for node in tree.subtree if node.attrs.get("pymc_scores_type") == kind]
    if not found:
        raise ScoreError(
            f"This DataTree holds no {kind}, or a damaged one. Pass the group that {kind}.to_datatree() made."
        )
    if len(found) > 1:
        raise ScoreError(f"This DataTree holds several results: pass one of {[node.path for node in found]}.")
    return found[0]


def _checksum(contents: str, arrays: dict[str, xr.Variable]) -> str:
    digest = hashlib.sha256(contents.encode())
    for name in sorted(arrays):
        values = np.asarray(arrays[name].values, "<f8")
        digest.update(f"{name}{values.shape}".encode())
        # NaN has many bit patterns, so all are replaced by the same one.
        digest.update(np.where(np.isnan(values), np.nan, values).tobytes())
    return digest.hexdigest()


def require_storable(names: Iterable[Hashable]) -> None:
    """Refuse a model's name that would not come back unchanged from a file."""
    for name in names:
        if decode(encode(name)) != name:
            raise ScoreError(
                f"The name {name!r} could not be stored as it is. Name the models by text, such as str(name)."
            )


def encode(label: Hashable) -> object:
    """A label in a form that JSON can hold: itself, or a dict that names its type. Unknown types become text."""
    match label:
        case tuple():
            return {"tuple": [encode(part) for part in label]}
        case pd.Timestamp():
            return {"timestamp": label.isoformat(), "zone": label.tz and str(label.tz)}
        case datetime():
            return {"datetime": label.isoformat(), "zone": getattr(label.tzinfo, "key", None)}
        case time():
            return {"time": label.isoformat()}
        case frozenset():
            return {"set": [encode(part) for part in label]}
        case bytes():
            return {"bytes": label.hex()}
        case Decimal() | Fraction() | complex():
            return {"number": str(label), "type": "complex" if isinstance(label, complex) else type(label).__name__}
        case date():
            return {"date": label.isoformat()}
        case timedelta():
            return {"timedelta": pd.Timedelta(label).isoformat(), "plain": type(label) is timedelta}
        case pd.Period():
            return {"period": str(label), "frequency": label.freqstr}
        case pd.Interval():
            return {"interval": [encode(label.left), encode(label.right), label.closed]}
        case np.datetime64() | np.timedelta64():
            return encode(pd.Index([label])[0])
        case np.generic():
            return label.item()
    return label if label is None or isinstance(label, str | int | float) else str(label)


def decode(label: Any) -> Hashable:
    """The label that `encode` turned into this JSON value."""
    match label:
        case {"tuple": parts}:
            return tuple(decode(part) for part in parts)
        case {"timestamp": text, "zone": zone}:
            return _in_zone(pd.Timestamp(text), zone) if zone else pd.Timestamp(text)
        case {"datetime": "NaT"} | {"date": "NaT"}:  # pandas' missing time is a datetime that Python cannot parse.
            return pd.NaT
        case {"datetime": text, "zone": zone}:
            return datetime.fromisoformat(text).astimezone(ZoneInfo(zone)) if zone else datetime.fromisoformat(text)
        case {"date": text}:  # Format version 1 stored a datetime under this key too.
            return datetime.fromisoformat(text) if "T" in text else date.fromisoformat(text)
        case {"time": text}:
            return time.fromisoformat(text)
        case {"set": parts}:
            return frozenset(decode(part) for part in parts)
        case {"bytes": text}:
            return bytes.fromhex(text)
        case {"number": text, "type": kind}:
            return {"Decimal": Decimal, "Fraction": Fraction, "complex": complex}[kind](text)
        case {"timedelta": text, "plain": True}:
            return pd.Timedelta(text).to_pytimedelta()
        case {"timedelta": text}:
            return pd.Timedelta(text)
        case {"period": text, "frequency": frequency}:
            return pd.Period(text, frequency)
        case {"interval": [left, right, closed]}:
            return pd.Interval(decode(left), decode(right), closed)
    return label


def _in_zone(moment: pd.Timestamp, zone: str) -> pd.Timestamp:
    """The same moment in the time zone that prints as `zone`. If that names no zone, it keeps its offset from UTC."""
    # A zone of dateutil prints as the file that it was read from, such as tzfile('…/zoneinfo/Europe/London').
    name = zone.removeprefix("tzfile('").removesuffix("')").rpartition("zoneinfo/")[2]
    try:
        return moment.tz_convert(name)
    except (KeyError, ValueError):
        return moment
