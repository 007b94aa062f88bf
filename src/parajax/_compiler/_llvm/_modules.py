"""Dividing a module of LLVM IR into several, which can be compiled at the same time."""

_LEAST_CHARACTERS = (
    30_000  # of a module, which LLVM takes a few times as long for as it does to start
)
_START, _END = "\ndefine ", "\n}"


def split(source: str, most: int) -> list[str]:
    """Modules of about one size. Each declares the functions that the others define."""
    count = min(most, len(source) // _LEAST_CHARACTERS)
    if count < 2:
        return [source]
    common, *pieces = f"\n{source}".split(_START)
    functions = []
    for piece in pieces:
        function, _, rest = piece.partition(_END)
        functions.append(function.removeprefix("internal "))
        common += rest
    groups: list[list[str]] = [[] for _ in range(min(count, len(functions)))]
    sizes = [0] * len(groups)
    for function in sorted(functions, key=len, reverse=True):
        groups[smallest := sizes.index(min(sizes))].append(function)
        sizes[smallest] += len(function)

    def module(own: list[str]) -> str:
        heads = (x.partition(" {\n")[0] for group in groups if group is not own for x in group)
        declared = "".join(f"\ndeclare {x}" for x in heads)
        return common + declared + "".join(_START + x + _END for x in own)

    return list(map(module, groups))
