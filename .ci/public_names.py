"""Every name outside zeropar::detail has a comment, and stands in docs/api.md.

The headers are formatted, so a declaration at namespace scope starts in the first column.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

TYPE = re.compile(r"(?:struct|class|enum class|concept|using) (\w+)")
FUNCTION_OR_CONSTANT = re.compile(r"(?:\S.*? )?(\w+|operator\S)(?:\(| =|\{)")
NO_NAME = ("#", "/", "}", " ", "template", "static_assert", "namespace")


def public_names(header: Path) -> Iterator[tuple[str, bool]]:
    """Each with whether a comment stands before it."""
    namespaces: list[str] = []
    commented = False
    for line in header.read_text().splitlines():
        if line.startswith("namespace "):
            namespaces.append(line)
        elif line.startswith("}  // namespace"):
            namespaces.pop()
        elif line.startswith("///"):
            commented = True
        elif not line:
            commented = False
        elif namespaces and "detail" not in "".join(namespaces) and not line.startswith(NO_NAME):
            found = TYPE.match(line) or FUNCTION_OR_CONSTANT.match(line)
            if found:
                yield found[1], commented


def main() -> None:
    root = Path(__file__).parent.parent
    code = " ".join(re.findall(r"`([^`]*)`", (root / "docs/api.md").read_text()))
    listed = set(re.findall(r"operator\S|\w+", code))
    faults, total = [], 0
    for header in sorted((root / "include").rglob("*.hpp")):
        # The first of several overloads speaks for all.
        for name, commented in dict(reversed(list(public_names(header)))).items():
            total += 1
            if not commented:
                faults.append(f"{header.relative_to(root)}: {name} has no comment")
            if name not in listed:
                faults.append(f"{header.relative_to(root)}: {name} is not in docs/api.md")
    if faults or total == 0:
        sys.exit("\n".join(faults))
    print(f"{total} public names")


if __name__ == "__main__":
    main()
