"""The sample logs of `floodmark sample`, as tables."""

import pyarrow as pa

from engine._lab.samples import SCHEMA, sample_batches


def sample_table(*arguments, **options):
    return pa.Table.from_batches(sample_batches(*arguments, **options), SCHEMA)
