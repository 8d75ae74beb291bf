"""Reads text columns from a local JSON, JSONL, CSV or Parquet file, or from a data set on the hub."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas
import pyarrow.parquet
from datasets import Dataset, load_dataset

Row = dict[str, Any]


class DataError(ValueError):
    """The data cannot be used. The message is one line, fit to show to the user."""


def load_columns(
    source: str,
    required: Sequence[str],
    optional: Sequence[str] = (),
    config: str | None = None,
    split: str = "train",
) -> Dataset:
    """The named columns as text. An optional column that is absent or empty comes back as ""."""
    try:
        rows = [row for row in _read(source, config, split) if any(value not in (None, "") for value in row.values())]
        return _select(rows, required, optional)
    except UnicodeDecodeError as error:
        raise DataError(f"{source}: not UTF-8 text. Save it again as UTF-8.") from error
    except json.JSONDecodeError as error:
        raise DataError(f"{source}: not valid JSON. {error}") from error
    except pandas.errors.ParserError as error:
        advice = "Start with the header, separate fields with commas, and quote text that holds one."
        raise DataError(f"{source}: {str(error).rpartition('error: ')[2].strip()}. {advice}") from error
    except (OSError, ValueError) as error:
        raise DataError(f"{source}: {' '.join(str(error).split())}") from error


def _read(source: str, config: str | None, split: str) -> Iterator[Row]:
    path = Path(source).expanduser()
    reader = READERS.get(path.suffix.lower())
    if reader is None and path.is_file():
        raise ValueError(f"unknown file type. Use one of {', '.join(READERS)}.")
    if reader is None:
        return iter(load_dataset(source, config, split=split))
    if not path.is_file():
        raise ValueError("no such file.")
    if split != "train":
        raise ValueError(f"a single file has no split {split!r}.")
    return reader(path)


def _read_csv(path: Path) -> Iterator[Row]:
    """Every cell stays text, such as "007" and "NA". The header is read as a row, so that it cannot be renamed."""
    with path.open(encoding="utf-8-sig") as file:
        table = pandas.read_csv(file, header=None, dtype=str, na_filter=False)
    names, *records = [cells for cells in table.values.tolist() if any(cell.strip() for cell in cells)] or [[]]
    header = [name.strip() for name in names]
    if repeated := {name for name in header if name and header.count(name) > 1}:
        raise ValueError(f"the header repeats {sorted(repeated)}.")
    return (dict(zip(header, cells, strict=True)) for cells in records)


def _read_json(path: Path) -> Iterator[Row]:
    """One array of objects, or objects one after another: both are found under either suffix."""
    text = path.read_text(encoding="utf-8-sig")
    decoder = json.JSONDecoder(parse_int=str, parse_float=str)
    position = 0
    while position < len(text):
        if text[position].isspace():
            position += 1
            continue
        value, position = decoder.raw_decode(text, position)
        for row in value if isinstance(value, list) else [value]:
            if not isinstance(row, dict):
                raise ValueError(f"each row must be a JSON object, but one is {row!r:.40}.")
            yield row


def _read_parquet(path: Path) -> Iterator[Row]:
    return iter(pyarrow.parquet.read_table(path).to_pylist())


READERS = {".json": _read_json, ".jsonl": _read_json, ".csv": _read_csv, ".parquet": _read_parquet}


def _select(rows: list[Row], required: Sequence[str], optional: Sequence[str]) -> Dataset:
    if not rows:
        raise ValueError("no rows.")
    found = list(dict.fromkeys(name for row in rows for name in row))
    for column in required:
        if column not in found:
            raise ValueError(f"no column {column!r}. The columns are {found}.")
    columns: dict[str, list[str]] = {column: [] for column in (*required, *optional)}
    for number, row in enumerate(rows, start=1):
        for column, texts in columns.items():
            value = row.get(column)
            if isinstance(value, (list, dict, bytes)):
                raise ValueError(f"row {number} holds a {type(value).__name__} in {column!r}, where text is expected.")
            text = "" if value is None or value != value else str(value)  # only NaN differs from itself
            if column in required and not text.strip():
                raise ValueError(f"row {number} has nothing in {column!r}.")
            texts.append(text)
    return Dataset.from_dict(columns)
