"""Functions that convert a pandas frame to each supported kind of table."""

import dask.dataframe as dd
import pandas as pd
import polars as pl
import pyarrow as pa


def convert_to_arrow(frame):
    return pa.Table.from_pandas(frame, preserve_index=False)


def convert_to_dask(frame):
    return dd.from_pandas(frame, npartitions=3, sort=False)


TABLES = {
    "pandas": pd.DataFrame.copy,
    "pandas nullable": pd.DataFrame.convert_dtypes,
    "pandas arrow": lambda frame: convert_to_arrow(frame).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_pandas,
    "pyarrow": convert_to_arrow,
    "pyarrow batch": lambda frame: pa.RecordBatch.from_pandas(frame, preserve_index=False),
    "dask": convert_to_dask,
}
