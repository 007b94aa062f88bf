"""Write the compiler's table of rules into docs/operations.md."""

import collections
import re
from pathlib import Path

from parajax._compiler._passes._expand import EXPANSIONS
from parajax._compiler._rules import RULES

PAGE = Path(__file__).parent.parent / "docs" / "operations.md"


def main():
    kinds = collections.defaultdict(list)
    for name, rule in RULES.items():
        kinds[rule.__module__.rpartition("._")[2]].append(f"`{name}`")
    kinds["written in terms of others"] = [f"`{name}`" for name in EXPANSIONS]
    rows = "".join(f"| {kind} | {', '.join(sorted(names))} |\n" for kind, names in kinds.items())
    table = f"<!-- rules -->\n\n| Kind | Operations |\n|---|---|\n{rows}\n<!-- end -->"
    PAGE.write_text(re.sub(r"(?s)<!-- rules -->.*<!-- end -->", table, PAGE.read_text()))


if __name__ == "__main__":
    main()
