"""Choosing the loop in which a lane that has finished takes a new row."""

from .._cost._instructions import op_cost
from .._ir._graph import Region, clone, is_uneven
from ._variance import find_varying


def choose_refilled(graph: Region) -> Region:
    """Mark the costliest uneven loop, unless it relies on its lanes being in step."""
    loops = [i for i, op in enumerate(graph.ops) if op.name == "while" and is_uneven(op)]
    if not loops:
        return graph
    place, trial = max(loops, key=lambda i: op_cost(graph.ops[i])), clone(graph)
    loop = trial.ops[place] = trial.ops[place].but(attributes={"refilled": True})
    for region in loop.regions:
        for param in region.params:
            param.varying = True
    find_varying(trial)
    return trial if op_cost(loop) <= 1.5 * op_cost(graph.ops[place]) else graph
