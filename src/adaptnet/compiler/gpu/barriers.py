"""Groups a program's operations into the fewest intervals between barriers."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import cast

from numpy.lib.array_utils import byte_bounds

from adaptnet.compiler.gpu.program import Branch, Interval, Operation, RangeLoop, Statement
from adaptnet.compiler.runtime.workspace import get_allocation


def insert_barriers(statements: Sequence[Statement]) -> list[Statement]:
    """Replace the operations in `statements` with `Interval`s."""
    result: list[Statement] = []
    for is_operation, run in groupby(statements, lambda x: isinstance(x, Operation)):
        if is_operation:
            result += _group_operations(cast(list[Operation], list(run)))
            continue
        for statement in run:
            if isinstance(statement, Branch | RangeLoop):
                statement = replace(statement, body=insert_barriers(statement.body))
            result.append(statement)
    return result


def _group_operations(operations: Sequence[Operation]) -> list[Interval]:
    """Put each operation just after the last one that writes its memory, or reads its output."""
    intervals: list[Interval] = []
    # By allocation, byte range and whether it is written: the last interval with such an access.
    last_accesses: defaultdict[int, dict[tuple[int, int, bool], int]] = defaultdict(dict)
    for operation in operations:
        accesses = [
            (last_accesses[id(get_allocation(array))], *byte_bounds(array), is_write)
            for arrays, is_write in ((operation.reads, False), (operation.writes, True))
            for array in arrays
        ]
        conflicts = (
            index
            for earlier, start, stop, is_write in accesses
            for (other_start, other_stop, was_written), index in earlier.items()
            if (is_write or was_written) and start < other_stop and other_start < stop
        )
        index = max(conflicts, default=-1) + 1
        if index == len(intervals):
            intervals.append(Interval([]))
        intervals[index].operations.append(operation)
        for earlier, start, stop, is_write in accesses:
            earlier[start, stop, is_write] = max(earlier.get((start, stop, is_write), 0), index)
    return intervals
