"""Accumulate the products of the confounds with themselves and the views, over chunks of rows."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from covary.backend.arrays import Floats
from covary.core.errors import InputError
from covary.core.formatting import format_list
from covary.data.confound_terms import get_absorbed_name
from covary.data.views import Views
from covary.preprocessing.confounds.absorption import build_absorption_terms
from covary.preprocessing.confounds.coding import ConfoundCoding, compute_term_columns
from covary.preprocessing.layout import Layout
from covary.samples.protocol import Block

_NUMERIC_KEY, _TERM_KEY = object(), object()


class CodedBlock(NamedTuple):
    """A block of confounds, as indices of the columns of a `StreamedDesign`."""

    coding: ConfoundCoding
    columns: list[int]
    offsets: Floats
    """What was subtracted from each of the `columns`."""
    absorbed_columns: list[int]
    """The indicators of an absorbed confound, which are not among the `columns`."""


class StreamedDesign:
    """The intercept, numeric confounds and terms, and then sparse indicators of all levels so far.

    Its storage is linear in the number of levels, which any chunk may increase.
    """

    def __init__(self, first_layout: Layout) -> None:
        data, self._first_codings = first_layout.data, first_layout.codings
        self._views_by_block = {
            steps.confounds: view
            for view, steps in first_layout.steps_by_view.items()
            if steps.confounds
        }
        self._dtypes = {view: _read_dtypes(data, view) for view in data.names}
        self._terms = {block: data.get_terms(view) for block, view in self._views_by_block.items()}
        self._centers = {key: column.mean() for key, column in self._read_numbers(data).items()}
        self._dense_count = 1 + len(self._centers)
        self._level_indices: dict[Any, dict[Any, int]] = {
            (block, name): {} for block in self._terms for name in self._first_codings[block].levels
        }
        """By block and confound, the column of each level."""
        self._level_gram = csr_array((0, 0))
        self._dense_products = np.zeros((self._dense_count,) * 2)
        self.products = {
            view: np.zeros((self._dense_count, len(names))) for view, names in data.columns.items()
        }
        """By view, (design columns, features)."""

    def _read_numbers(self, data: Views) -> dict[Any, Floats]:
        columns: dict[Any, Floats] = {}
        for block, view in self._views_by_block.items():
            frame = data.confounds[view]
            for name in self._first_codings[block].numeric_names:
                columns[block, name, _NUMERIC_KEY] = frame[name].to_numpy(float)
            for index, column in enumerate(compute_term_columns(frame, self._terms[block]).T):
                columns[block, index, _TERM_KEY] = column
        return columns

    def _encode_levels(self, data: Views) -> csr_array:
        """Register any new levels, and return (rows, all levels so far)."""
        level_count, columns = self._level_gram.shape[0], []
        for (block, name), indices in self._level_indices.items():
            codes, levels = pd.factorize(data.confounds[self._views_by_block[block]][name])
            for level in (level for level in levels if level not in indices):
                indices[level], level_count = self._dense_count + level_count, level_count + 1
            columns.append(np.array([indices[level] for level in levels])[codes])
        cells = np.tile(np.arange(len(data)), len(columns)), np.hstack(columns) - self._dense_count
        return csr_array((np.ones(len(cells[0])), cells), (len(data), level_count))

    def add_chunk(self, data: Views, tables: Mapping[str, Floats]) -> None:
        """Add the products of the confounds of `data` with its `tables`, which are by view."""
        data = data.with_stratum_confound()
        for view, expected in self._dtypes.items():
            if (dtypes := _read_dtypes(data, view)) != expected:
                names = [n for n in expected | dtypes if expected.get(n) != dtypes.get(n)]
                raise InputError(
                    f"The confounds {format_list(names)} are not as in the first chunk."
                )
        numbers = (column - self._centers[key] for key, column in self._read_numbers(data).items())
        dense = np.column_stack([np.ones(len(data)), *numbers])
        indicators = self._encode_levels(data) if self._level_indices else None
        if indicators is not None:
            self._level_gram.resize((indicators.shape[1],) * 2)
            self._level_gram += indicators.T @ indicators

        def add_products(previous: Floats, table: Floats) -> Floats:
            products = dense.T @ table
            if indicators is not None:
                products = np.vstack([products, indicators.T @ table])
            products[: len(previous)] += previous
            return products

        self._dense_products = add_products(self._dense_products, dense)
        self.products = {view: add_products(self.products[view], tables[view]) for view in tables}

    @property
    def column_sums(self) -> Floats:
        """The first is the number of rows."""
        return self._dense_products[:, 0]

    def multiply_columns(self, columns: list[int]) -> Floats:
        """Return (all design columns, `columns`): their sums of products."""
        is_dense, indices = np.less(columns, self._dense_count), np.array(columns)
        products = np.empty((len(self._dense_products), len(columns)))
        products[:, is_dense] = self._dense_products[:, indices[is_dense]]
        if len(levels := indices[~is_dense]):
            level_products = self._level_gram[levels - self._dense_count].toarray()
            products[:, ~is_dense] = np.hstack([self._dense_products[levels], level_products]).T
        return products

    def count_shared_rows(self, first_levels: list[int], second_levels: list[int]) -> csr_array:
        """Return the contingency table of two lists of indicator columns."""
        rows, columns = (np.array(x) - self._dense_count for x in (first_levels, second_levels))
        return self._level_gram[rows][:, columns]

    def build_coded_blocks(self) -> dict[Block, CodedBlock]:
        """Return the coding of all rows so far. A confound with very many levels is absorbed."""
        return {block: self._build_coded_block(block) for block in self._terms}

    def _build_coded_block(self, block: Block) -> CodedBlock:
        first_coding, row_count = self._first_codings[block], int(self.column_sums[0])
        indices = {name: self._level_indices[block, name] for name in first_coding.levels}
        terms = (
            *build_absorption_terms({n: len(indices[n]) for n in first_coding.categorical_names}),
            *(term for term in self._terms[block] if not term.is_absorption),
        )
        absorbed_name = get_absorbed_name(terms)
        numeric_columns, term_columns = (
            [i for i, key in enumerate(self._centers, 1) if key[0] == block and key[2] is kind]
            for kind in (_NUMERIC_KEY, _TERM_KEY)
        )
        level_columns, levels = [], {}
        for name, by_level in indices.items():
            fractions = self.column_sums[columns := list(by_level.values())] / row_count
            levels[name] = pd.Series(fractions, list(by_level))
            level_columns += [0] if name == absorbed_name else columns
        is_constant = self._dense_products[numeric_columns, numeric_columns] == 0
        names = first_coding.numeric_names
        columns = numeric_columns + level_columns + term_columns
        offsets = dict(enumerate(self._centers.values(), 1))
        return CodedBlock(
            ConfoundCoding(names, names[is_constant], levels, None, row_count, terms),
            columns,
            np.array([offsets.get(column, 0.0) for column in columns]),
            [] if absorbed_name is None else list(indices[absorbed_name].values()),
        )


def _read_dtypes(data: Views, view: str) -> dict[Any, str]:
    return data.confounds[view].dtypes.map(str).to_dict() if view in data.confounds else {}
