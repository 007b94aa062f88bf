"""Making a failing program as small as it can be while it still fails."""

from .program import EXACT, INPUT_BOUND, ROUNDED, Input, input_data


def _prune(block, needed):
    """Adds the names that `block` uses to `needed`."""
    needed.update(x.name for x in block.results)
    steps = []
    for step in reversed(block.steps):
        if any(x.name in needed for x in step.targets):
            needed.update(x.name for x in step.operands)
            steps.append(step._replace(blocks=tuple(_prune(x, needed) for x in step.blocks)))
    return block._replace(steps=tuple(reversed(steps)))


def without_unused(program):
    needed = {program.inputs[0].value.name}  # something has to be mapped
    body = _prune(program.body, needed)
    inputs = tuple(x for x in program.inputs if x.value.name in needed)
    return program._replace(inputs=inputs, body=body)


def _substitute(block, old, new):
    """A use keeps what it assumed of `old`. One with a bound of 0 relies on `old` itself."""

    def swap(values):
        return tuple(
            x._replace(name=new.name) if x.name == old.name and x.bound else x for x in values
        )

    steps = tuple(
        step._replace(
            operands=swap(step.operands),
            blocks=tuple(_substitute(inner, old, new) for inner in step.blocks),
        )
        for step in block.steps
    )
    return block._replace(steps=steps, results=swap(block.results))


def _with_results(program, results):
    return program._replace(body=program.body._replace(results=tuple(results)))


def _other_results(program):
    results = program.body.results
    if len(results) > 1:
        yield from (_with_results(program, [x]) for x in results)
    for step in program.body.steps:
        yield from (_with_results(program, [x]) for x in step.targets if x not in results)


def _without_a_step(program):
    """Its result is replaced by one of its operands, or by a new input."""
    for step in reversed(list(program.body.walk())):
        for target in step.targets:
            if target.kind not in (EXACT, ROUNDED):
                continue
            for x in step.operands:
                if x.can_replace(target):
                    yield program._replace(body=_substitute(program.body, target, x))
            new = target._replace(name=f"{target.name}_in", bound=INPUT_BOUND)
            if all(x.value.name != new.name for x in program.inputs):
                body = _substitute(program.body, target, new)
                for role in ("mapped", "shared"):
                    added = Input(new, role, input_data(new, int(target.name[1:])))
                    yield program._replace(inputs=(*program.inputs, added), body=body)


def _candidates(program):
    yield program._replace(other_rows=None)
    yield from _other_results(program)
    yield from _without_a_step(program)
    yield program._replace(batched=False)
    yield from (program._replace(rows=rows) for rows in (1, 3, 8, 19))


def size(program):
    steps = sum(1 for _ in program.body.walk())
    extras = bool(program.other_rows) + program.batched
    return steps, len(program.body.results), extras, program.rows


def shrink(program, fails, most_tries=150):
    """A program that `fails`, and in which no one simplification does."""
    tried = set()
    while True:
        smaller = {without_unused(x): None for x in _candidates(program)}
        fresh = [x for x in smaller if size(x) < size(program) and x not in tried]
        for candidate in sorted(fresh, key=size):
            if len(tried) == most_tries:
                return program
            tried.add(candidate)
            if fails(candidate):
                program = candidate
                break
        else:
            return program
