"""Access to users' containers: tables through narwhals, and xarray, Dask and structured arrays.

This is the only module that identifies container types. It imports none of their libraries: a container can exist
only if its library is already loaded.
"""

import math
import sys
from collections.abc import Mapping
from typing import Any

import narwhals as nw
import numpy as np
from narwhals import dependencies
from scipy.sparse import issparse

from .._resources import require_memory
from ..records import Array

NUMERIC_KINDS = "biufc"
"""The NumPy dtype kinds that convert to float64 or complex128 by a cast."""

FLOAT_BYTES = 8

_UNLABELED_TYPES = frozenset(
    {np.ndarray, np.memmap, np.ma.MaskedArray, list, tuple, float, int, complex, np.float64, np.int64, type(None)}
)


def _is_instance(values: Any, module_name: str, class_name: str) -> bool:
    return isinstance(values, getattr(sys.modules.get(module_name), class_name, ()))


def is_plain(values: Any) -> bool:
    """Return whether `values` is a NumPy array, a list or a scalar, which has no labels and is not lazy."""
    return type(values) in _UNLABELED_TYPES and not is_structured_array(values)


def is_structured_array(values: Any) -> bool:
    """Return whether `values` is a one-dimensional NumPy array with named fields."""
    return isinstance(values, np.ndarray) and values.dtype.names is not None and values.ndim == 1


def is_dask_array(values: Any) -> bool:
    """Return whether `values` is a Dask array."""
    return _is_instance(values, "dask.array", "Array")


def is_dask_frame(values: Any) -> bool:
    """Return whether `values` is a Dask data frame, series or index."""
    return _is_instance(values, "dask.dataframe", "DataFrame") or _is_instance(values, "dask.dataframe", "Series")


def is_xarray(values: Any) -> bool:
    """Return whether `values` is an xarray `DataArray`."""
    return _is_instance(values, "xarray", "DataArray")


def is_index(values: Any) -> bool:
    """Return whether `values` is a pandas index."""
    return dependencies.is_pandas_index(values)


def is_pandas_frame(values: Any) -> bool:
    """Return whether `values` is a pandas data frame."""
    return _is_instance(values, "pandas", "DataFrame")


def is_frame(values: Any) -> bool:
    """Return whether `values` is a data frame in memory."""
    return dependencies.is_into_dataframe(values) and not is_series(values)


def is_series(values: Any) -> bool:
    """Return whether `values` is a single column of a data frame in memory."""
    return dependencies.is_into_series(values)


def is_table(values: Any) -> bool:
    """Return whether the rows of `values` are records: whether it is a frame, a series or a structured array."""
    return is_frame(values) or is_series(values) or is_structured_array(values) or is_dask_frame(values)


def is_mapping(values: Any) -> bool:
    """Return whether `values` is a mapping, other than an xarray `Dataset`, which is read as a table."""
    return isinstance(values, Mapping) and not _is_instance(values, "xarray", "Dataset")


def normalize_container(values: Any) -> Any:
    """Return the equivalent frame or series of a container that narwhals does not read, or else `values` itself."""
    if _is_instance(values, "pyarrow", "Array"):
        return sys.modules["pyarrow"].chunked_array([values])
    if _is_instance(values, "pyarrow", "RecordBatch"):
        return sys.modules["pyarrow"].table(values)
    if _is_instance(values, "pandas", "MultiIndex"):
        return values.to_frame(index=False, allow_duplicates=True)
    if is_index(values):
        return values.to_series(index=range(len(values)))
    if _is_instance(values, "xarray", "Dataset"):
        return values.to_dataframe()[list(values.data_vars)]
    return values


def _estimate_dask_bytes(collection: Any) -> int:
    """Return the size of a Dask collection as float64. Unknown chunk sizes cost one pass over the data."""
    if is_dask_frame(collection):
        return FLOAT_BYTES * len(collection) * math.prod(collection.shape[1:])
    if np.isnan(collection.shape).any():
        collection = collection.copy().compute_chunk_sizes()
    return int(max(FLOAT_BYTES, collection.dtype.itemsize) * collection.size)


def _is_dask_collection(values: Any) -> bool:
    if type(values) in _UNLABELED_TYPES:
        return False
    return is_dask_array(values) or is_dask_frame(values) or (is_xarray(values) and values.chunks is not None)


def compute_jointly(*arguments: Any) -> tuple[Any, ...]:
    """Return the arguments with each Dask collection replaced by its value.

    All are computed in one graph, because a shuffle orders its rows differently each time that it is computed.
    """
    collections = {index: values for index, values in enumerate(arguments) if _is_dask_collection(values)}
    if not collections:
        return arguments
    import dask

    byte_count = sum(map(_estimate_dask_bytes, collections.values()))
    alternative = "fit with centers= and the squared loss, which leaves the rows on the workers"
    require_memory(byte_count, "gathering the Dask data", alternative)
    computed = dict(zip(collections, dask.compute(*collections.values())))
    return tuple(computed.get(index, values) for index, values in enumerate(arguments))


def check_not_lazy(values: Any, name: str) -> None:
    """Refuse a lazy query, such as a polars `LazyFrame`, whose row order can change each time that it is run."""
    if dependencies.is_into_lazyframe(values):
        raise ValueError(
            f"{name} is a {type(values).__name__}, whose row order is not defined; collect the table once, and take "
            "all the arguments from the result"
        )


def get_axis_labels(values: Any, axis: int) -> Any:
    """Return the labels of one axis as a sequence (a pandas index for axis 0), or None if it has none."""
    if is_plain(values):
        return None
    if is_xarray(values):
        return values.indexes.get(values.dims[axis]) if axis < values.ndim else None
    if axis == 0 and is_index(values):
        return None
    values = normalize_container(values)
    if dependencies.is_pandas_like_dataframe(values) or dependencies.is_pandas_like_series(values):
        return values.axes[axis] if axis < values.ndim else None
    if axis != 1:
        return None
    if is_structured_array(values):
        return values.dtype.names
    if dependencies.is_polars_dataframe(values) or dependencies.is_dask_dataframe(values):
        return values.columns
    return nw.from_native(values).columns if is_frame(values) else None


def get_series_name(values: Any) -> Any:
    """Return the name of a one-dimensional labeled container, or None."""
    is_labeled = is_series(values) or is_index(values) or is_xarray(values) or is_dask_frame(values)
    if not is_labeled or getattr(values, "ndim", 1) != 1:
        return None
    name = getattr(values, "name", None)
    return None if isinstance(name, str) and not name else name


def get_time_zone(values: Any, column: int) -> str | None:
    """Return the time zone of one column of a frame or a series, or None if it has none."""
    values = normalize_container(values)
    if is_series(values):
        dtype = nw.from_native(values, series_only=True).dtype
    elif is_frame(values):
        dtype = _wrap_frame(values).schema.dtypes()[column]
    else:
        return None
    return dtype.time_zone if isinstance(dtype, nw.Datetime) else None


def _wrap_frame(frame: Any) -> nw.DataFrame[Any]:
    if (
        dependencies.is_pandas_like_dataframe(frame) and not frame.columns.is_unique
    ):  # narwhals requires distinct labels
        frame = frame.set_axis(range(frame.shape[1]), axis=1)
    return nw.from_native(frame, eager_only=True)


def read_series(series: Any) -> Array:
    """Return a series as a NumPy array of numbers, UTC dates, durations or objects."""
    dtype = getattr(series, "dtype", None)
    if isinstance(dtype, np.dtype):
        return series.to_numpy()
    wrapped = nw.from_native(series, series_only=True)
    if wrapped.dtype == nw.Array and dependencies.is_polars_series(series):  # how polars holds a matrix
        return wrapped.to_numpy()
    return _read_narwhals_series(wrapped)


def _read_narwhals_series(series: nw.Series[Any]) -> Array:
    dtype = series.dtype
    if dtype in (nw.Int128, nw.UInt128):
        series = series.cast(nw.Float64)
    elif dtype == nw.Categorical or dtype.is_nested():  # `to_numpy` drops the nulls of an Arrow dictionary
        return np.fromiter(series.to_list(), object, len(series))
    return series.to_numpy()


def read_numeric_frame(frame: Any) -> Array | None:
    """Return a frame whose columns all have plain numeric dtypes as one array, or None for any other frame.

    This is several times faster than `read_columns` for a small or wide frame.
    """
    if dependencies.is_polars_dataframe(frame):
        return frame.to_numpy() if set(frame.dtypes) == {dependencies.get_polars().Float64} else None
    if not dependencies.is_pandas_dataframe(frame):
        return None
    dtypes = set(frame.dtypes.to_numpy())
    if all(isinstance(dtype, np.dtype) and dtype.kind in NUMERIC_KINDS for dtype in dtypes):
        return frame.to_numpy(dtype=np.result_type(np.float64, *dtypes))
    return None


def read_columns(table: Any) -> list[Array]:
    """Return each column of a frame or a structured array, as `read_series` does."""
    if is_structured_array(table):
        return [table[field] for field in table.dtype.names]
    if is_pandas_frame(table):  # narwhals would double the time of a small frame
        return [read_series(column) for _, column in table.items()]
    return [_read_narwhals_series(column) for column in _wrap_frame(table).iter_columns()]


def is_in_memory(values: Any) -> bool:
    """Return whether the cells of `values` can be read as they are: it is neither lazy nor a sparse matrix."""
    return not (_is_dask_collection(values) or dependencies.is_into_lazyframe(values) or issparse(values))


def read_column(table: Any, column: int) -> Array:
    """Return one column of a frame or a structured array, as `read_series` does."""
    if is_structured_array(table):
        return table[table.dtype.names[column]]
    return _read_narwhals_series(_wrap_frame(table)[:, column])


def replace_column(values: Any, column: int, cells: Array) -> Any:
    """Return a copy of a frame, a series, or a structured, xarray or object array, with the `cells` in one `column`."""
    if dependencies.is_pandas_dataframe(values):
        frame = values.copy(deep=False)
        frame.isetitem(column, cells)
        return frame
    if dependencies.is_pandas_series(values):
        return type(values)(cells, index=values.index, name=values.name)
    if is_series(values):
        series = nw.from_native(values, series_only=True)
        return nw.new_series(series.name, cells, backend=series.implementation).to_native()
    if is_frame(values):
        frame = _wrap_frame(values)
        return frame.with_columns(nw.new_series(frame.columns[column], cells, backend=frame.implementation)).to_native()
    if is_structured_array(values):
        columns = read_columns(values)
        columns[column] = cells
        return np.rec.fromarrays(columns, names=values.dtype.names)
    array = np.array(values, object, order="C")
    if array.size:
        array.reshape(len(cells), -1)[:, column] = cells
    return values.copy(data=array) if is_xarray(values) else array
