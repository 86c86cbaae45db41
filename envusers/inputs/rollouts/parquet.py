"""Reads the rows of a Parquet file as JSON values. It needs pyarrow, from the `parquet` extra."""

from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from envusers.inputs.values import decoded

_BATCH_ROWS = 16


class ParquetError(Exception):
    """The text gives the cause and the remedy."""


def parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    try:
        arrow, parquet = import_module("pyarrow"), import_module("pyarrow.parquet")
    except ImportError:
        raise ParquetError(
            "reading Parquet needs pyarrow; install envusers with its extra, as envusers[parquet]"
        ) from None
    try:
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
                row_type = arrow.struct(batch.schema)
                yield from (_with_json_parsed(row, row_type) for row in batch.to_pylist())
    except (arrow.ArrowException, OSError, ValueError):
        raise ParquetError("the Parquet file is cut or damaged; copy it again") from None


def _with_json_parsed(value: Any, arrow_type: Any) -> Any:
    """TRL stores a value as JSON text, at any depth, wherever rows differ in its type or its keys."""
    if getattr(arrow_type, "extension_name", None) == "arrow.json":
        return decoded(value)
    if isinstance(value, dict):
        return {field.name: _with_json_parsed(value[field.name], field.type) for field in arrow_type}
    if isinstance(value, list) and hasattr(arrow_type, "value_type"):
        return [_with_json_parsed(item, arrow_type.value_type) for item in value]
    return value
