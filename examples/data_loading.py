"""Reads rows from a local JSON, JSONL, CSV or Parquet file, or from a data set on the hub."""

import glob
import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import datasets
from datasets import Dataset, Features, Value, load_dataset

Row = dict[str, Any]


class DataError(ValueError):
    """The data cannot be used. The message is one line, fit to show to the user."""


def column_key(name: str) -> str:
    return "_".join(name.lower().split())


@contextmanager
def reporting_on(source: str) -> Iterator[None]:
    """Turns whatever is wrong with the data into a DataError."""
    try:
        yield
    except (OSError, ValueError, datasets.builder.DatasetGenerationError) as error:
        cause = error.__cause__ if isinstance(error, datasets.builder.DatasetGenerationError) else error
        message = " ".join(str(cause or error).rpartition("C error: ")[2].split())
        if isinstance(cause, UnicodeError):
            message = "not UTF-8 text. Save it again as UTF-8."
        elif type(cause).__name__ == "ParserError":
            message += ". Start with the header, separate fields with commas, and quote text that holds one."
        raise DataError(f"{source}: {message}") from error


def load_columns(
    source: str,
    required: Sequence[str],
    optional: Sequence[str] = (),
    config: str | None = None,
    split: str = "train",
) -> Dataset:
    """The named columns as text. An optional column that is absent or empty comes back as ""."""
    with reporting_on(source):
        rows = load_rows(source, config, split)
        return Dataset.from_dict({name: texts(rows, name, name in required) for name in (*required, *optional)})


def load_rows(source: str, config: str | None, split: str) -> list[Row]:
    """Those that are not empty, with each column under its `column_key`."""
    rows = []
    for cells in _read(source, config, split):
        row: Row = {}
        for name, value in cells:
            if not is_empty(value) and not is_empty(row.get(column_key(name))):
                cause = f"repeats {column_key(name)!r}" if column_key(name) else "leaves several columns unnamed"
                raise ValueError(
                    f"the header {cause}. It must be the first row, with a different name for each column."
                )
            if is_empty(row.get(column_key(name))):
                row[column_key(name)] = value
        if not all(map(is_empty, row.values())):
            rows.append(row)
    if not rows:
        raise ValueError("no rows.")
    return rows


def is_empty(value: object) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())  # NaN differs from itself


def columns_of(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def cells(rows: list[Row], name: str, is_required: bool = True) -> list[Any]:
    found = [row.get(column_key(name)) for row in rows]
    if is_required and column_key(name) not in (columns := columns_of(rows)):
        hint = " Fields must be separated by commas." if len(columns) == 1 else ""
        raise ValueError(f"no column {name!r}. The columns are {columns}.{hint}")
    for number, value in enumerate(found, start=1):
        if is_required and is_empty(value):
            raise ValueError(f"row {number} has nothing in {name!r}.")
    return found


def texts(rows: list[Row], name: str, is_required: bool = True) -> list[str]:
    found = cells(rows, name, is_required)
    for number, value in enumerate(found, start=1):
        if isinstance(value, (list, dict, bytes)):
            raise ValueError(f"row {number} holds a {type(value).__name__} in {name!r}, where text is expected.")
    return ["" if is_empty(value) else str(value) for value in found]


Cells = Iterator[Sequence[tuple[str, Any]]]


def _read(source: str, config: str | None, split: str) -> Cells:
    path = Path(source).expanduser()
    reader = READERS.get(path.suffix.lower())
    if reader is None and path.is_file():
        raise ValueError(f"unknown file type. Use one of {', '.join(READERS)}.")
    if reader is None:
        yield from (list(row.items()) for row in load_dataset(source, config, split=split))
        return
    if not path.is_file():
        raise ValueError("no such file.")
    if split != "train":
        raise ValueError(f"a single file has no split {split!r}.")
    if path.stat().st_size:
        with tempfile.TemporaryDirectory() as cache:
            yield from reader(glob.escape(str(path)), {"cache_dir": cache, "keep_in_memory": True})


def _read_csv(path: str, options: dict[str, Any]) -> Cells:
    """Every cell stays text, such as "007" and "NA". The header is read as a row, so that it cannot be renamed."""
    options = {**options, "header": None, "na_filter": False, "skipinitialspace": True, "encoding": "utf-8-sig"}
    names = [str(number) for number in range(Dataset.from_csv(path, nrows=1, **options).num_columns)]
    table = Dataset.from_csv(path, names=names, features=Features(dict.fromkeys(names, Value("string"))), **options)
    header, *records = [list(row.values()) for row in table if not all(map(is_empty, row.values()))] or [[]]
    return (list(zip(header, record, strict=True)) for record in records)


def _read_json(path: str, options: dict[str, Any]) -> Cells:
    """Decoded by `json`: Dataset.from_json would rewrite "2024-01-02" as a time and 1.50 as 1.5."""
    text = Dataset.from_text(path, sample_by="document", encoding="utf-8-sig", **options)[0]["text"]
    is_array = text.lstrip().startswith("[")  # both layouts are found under either suffix
    for number, piece in enumerate([text] if is_array else text.split("\n"), start=1):
        try:
            value = json.loads(piece, parse_float=str) if piece.strip() else []
        except json.JSONDecodeError as error:
            where = f"line {error.lineno if is_array else number}"
            raise ValueError(f"{where} is not valid JSON ({error.msg}). Use an array, or an object a line.") from error
        for row in value if isinstance(value, list) else [value]:
            if not isinstance(row, dict):
                raise ValueError(f"each row must be a JSON object, but one is {row!r:.40}.")
            yield list(row.items())


def _read_parquet(path: str, options: dict[str, Any]) -> Cells:
    return (list(row.items()) for row in Dataset.from_parquet(path, **options))


READERS = {".json": _read_json, ".jsonl": _read_json, ".csv": _read_csv, ".parquet": _read_parquet}
