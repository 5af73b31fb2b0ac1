"""Python's standard library as a data set, with documents of real lengths."""

from typing import Any

import numpy as np

from jaxcp.data.config import DataConfig
from jaxcp.data.dataset import Dataset, list_sources
from jaxcp.hf.tokenizer import Bytes, Tokenizer


def open_data(tokenizer: Tokenizer, **settings: Any) -> Dataset:
    config = DataConfig(**settings)
    return Dataset(config, list_sources(config), tokenizer, tokenizer.size)


def standard_library(**settings: Any) -> Dataset:
    return open_data(Bytes(), **settings)


def standard_library_rows(length: int, rows: int) -> np.ndarray:
    return standard_library(seq_len=length, batch_size=rows).batches(seed=0).read(1).segment_ids
