"""Holds the API reference to the headers.

Every name outside zeropar::detail has a comment in its header, a place in the index of docs/api.md,
and an entry in docs/api/ with a signature and an example. Every signature there is in the headers.
tests/docs/check.sh compiles the examples. The word after ```cpp says what a block is:

    signature        declarations in the namespace zeropar
    members CLASS    declarations in that class
    anything else    an example

A signature may leave out a template head, a requires clause, base classes and `inline`, and may
have `...` after its `=`. A struct with a body lists all its fields in order, or ends with `// ...`.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent

TYPE = re.compile(r"(?:struct|class|enum class|concept|using) (\w+)")
FUNCTION_OR_CONSTANT = re.compile(r"(?:\S.*? )?(\w+|operator\S)(?:\(| =|\{)")
NO_NAME = ("#", "/", "}", " ", "template", "static_assert", "namespace")

TOKEN = re.compile(
    r"""//[^\n]*|/\*.*?\*/|^\#(?:\\\n|[^\n])*|^\ \ requires\ detail::[^\n]*"""
    r"""|(R"\(.*?\)"|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])+'|\d[\w']*"""
    r"""|operator(?:\(\)|[^\w\s(]+)|\w+|::|<<|\.\.\.|\S)""",
    re.S | re.M,
)
UNSAID = ("inline", "ZEROPAR_HOST_DEVICE")
ACCESS = (["public"], ["protected"], ["private"])
BLOCK = re.compile(r"^```cpp (\S+) ?(\S*)\n(.*?)^```", re.S | re.M)

# A program never spells these types, so their examples show the call that leads to them.
REACHED_THROUGH = {
    "Communicator": "describe_transport",
    "Threads": "describe_transport",
    "Mpi": "describe_transport",
    "Nccl": "describe_transport",
    "TorchOptimizer": "shard_optimizer",
}

Scope = tuple[str, ...]  # the namespaces and classes below zeropar


def public_names(header: Path) -> Iterator[tuple[str, bool]]:
    """Each with whether a comment stands before it.

    The headers are formatted, so a declaration at namespace scope starts in the first column.
    """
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


def tokens_of(code: str) -> list[str]:
    """Without comments, preprocessor lines and what a signature leaves unsaid."""
    return [token for token in TOKEN.findall(code) if token and token not in UNSAID]


def after_brackets(tokens: list[str], start: int) -> int:
    """The position after the bracket that closes the one at `start`."""
    opening, depth = tokens[start], 0
    closing = {"(": ")", "{": "}", "<": ">"}[opening]
    for position in range(start, len(tokens)):
        depth += (tokens[position] == opening) - (tokens[position] == closing)
        if depth == 0:
            return position + 1
    return len(tokens)


@dataclass
class Declaration:
    """Its parts have one space between tokens."""

    scope: Scope
    template: str
    text: str
    bases: str = ""
    members: list["Declaration"] | None = None  # of a class with a body

    def outline(self) -> str:
        """Without template arguments and the initialiser."""
        text, found = re.split(r" [={]", self.text)[0], 1
        while found:
            text, found = re.subn(r" <[^<>]*>", "", text)
        return text

    def name(self) -> str:
        found = TYPE.match(self.text)
        return found[1] if found else self.outline().split(" (")[0].split()[-1]

    def is_promised_field(self) -> bool:
        """Not one of a type from zeropar::detail."""
        other = re.match(r"(static|using|friend|enum|struct|class)\b|detail ::", self.text)
        return not other and not re.search(r"\((?! \*)", self.outline().split(")")[0])

    def shows(self, real: "Declaration") -> bool:
        elided = self.text.endswith("= ...") and real.text.startswith(self.text.removesuffix("..."))
        return (
            (elided or self.text == real.text)
            and self.template in ("", real.template)
            and self.bases in ("", real.bases)
        )


def statements(tokens: list[str]) -> Iterator[tuple[list[str], list[str] | None]]:
    """Each with the body of its namespace, class or function, if it has one."""
    start = position = 0
    while position < len(tokens):
        token = tokens[position]
        end = after_brackets(tokens, position) if token in ("(", "{") else position + 1
        head = tokens[start:position]
        if token == ";" or (token == ":" and head in ACCESS):
            yield head, None
            start = end
        elif token == "{":  # Braces that a statement goes on after are an initialiser, not a body.
            is_class = split_template(head)[1][:1] in (["struct"], ["class"])
            if is_class or tokens[end : end + 1] not in ([";"], [","], ["("], ["<<"]):
                yield head, tokens[position + 1 : end - 1]
                start = end
        position = end


def split_template(head: list[str]) -> tuple[list[str], list[str]]:
    length = after_brackets(head, 1) if head[:2] == ["template", "<"] else 0
    return head[:length], head[length:]


def declarations(tokens: list[str], scope: Scope) -> Iterator[Declaration]:
    """Those in any namespace, except what follows `private:` or `protected:`."""
    public = True
    for head, body in statements(tokens):
        template, rest = split_template(head)
        if head in ACCESS:
            public = head == ["public"]
        elif head[:1] == ["namespace"]:
            inner = [word for word in head[1:] if word not in ("::", "zeropar")]
            yield from declarations(body or [], (*scope, *inner))
        elif rest and public and rest[0] != "static_assert":
            found = Declaration(scope, " ".join(template), " ".join(rest).replace(", }", "}"))
            if rest[0] in ("struct", "class"):
                found.text, _, found.bases = found.text.partition(" : ")
                if body is not None:
                    found.members = list(declarations(body, (*scope, found.name())))
            elif body is not None:
                found.text = found.text.partition(" : ")[0]  # without a constructor's initialisers
            yield found


class Library:
    """What the headers declare."""

    def __init__(self, headers: list[Path]) -> None:
        self.declared: dict[Scope, list[tuple[Path, Declaration]]] = defaultdict(list)
        self.classes: dict[str, list[Declaration]] = defaultdict(list)
        for header in headers:
            for found in declarations(tokens_of(header.read_text()), ()):
                self.declared[found.scope].append((header, found))
                if found.members is not None:
                    self.classes[found.name()].append(found)

    def members(self, real: Declaration) -> list[Declaration]:
        """With those that it inherits."""
        names = set(re.findall(r"public (?:\w+ :: )*(\w+)", real.bases)) - {real.name()}
        bases = [base for name in names for base in self.classes[name]]
        return (real.members or []) + [member for base in bases for member in self.members(base)]

    def class_named(self, path: str) -> list[Declaration]:
        *scope, name = path.split("::")
        return [real for real in self.classes[name] if real.scope == tuple(scope)]

    def faults(self, shown: Declaration, candidates: list[Declaration]) -> Iterator[str]:
        """Where `shown` differs from the declaration that it stands for."""
        matches = [real for real in candidates if shown.shows(real)]
        if not matches:
            yield f"`{shown.text}` is not declared so in {'::'.join(('zeropar', *shown.scope))}"
        elif shown.members is not None:
            members = [member for real in matches for member in self.members(real)]
            listed = [member for member in shown.members if member.text != "..."]
            for member in listed:
                yield from self.faults(member, members)
            if shown.text.startswith("struct") and listed == shown.members:
                fields = [member.name() for member in members if member.is_promised_field()]
                if fields != [member.name() for member in listed if member.is_promised_field()]:
                    yield f"{shown.name()} must list its fields in this order: {', '.join(fields)}"


def uses(example: list[str], name: str) -> bool:
    if name in REACHED_THROUGH:
        return REACHED_THROUGH[name] in example
    if name.startswith("operator"):
        return name.removeprefix("operator") in example
    return f" :: {name} " in f"{' '.join(example)} "


class Reference:
    """What the pages of docs/api/ show. An entry reaches from one heading to the next."""

    def __init__(self, library: Library) -> None:
        self.library = library
        self.faults: list[str] = []
        self.signed: set[tuple[Path, str]] = set()
        self.exemplified: set[tuple[Path, str]] = set()
        for page in sorted((ROOT / "docs/api").glob("*.md")):
            for entry in re.split(r"^##+ ", page.read_text(), flags=re.M):
                self.faults += [f"{page.relative_to(ROOT)}: {fault}" for fault in self.read(entry)]

    def read(self, entry: str) -> Iterator[str]:
        library = self.library
        names: set[tuple[Path, str]] = set()
        example: list[str] = []
        for kind, owner, code in BLOCK.findall(entry):
            if kind == "signature":
                for shown in declarations(tokens_of(code.replace("// ...", "...;")), ()):
                    declared = library.declared[shown.scope]
                    yield from library.faults(shown, [real for _, real in declared])
                    names |= {(file, real.name()) for file, real in declared if shown.shows(real)}
            elif kind == "members":
                members = [m for real in library.class_named(owner) for m in library.members(real)]
                for shown in declarations(tokens_of(code), (owner,)):
                    yield from library.faults(shown, members)
            else:
                example += tokens_of(code)
        self.signed |= names
        self.exemplified |= {(header, name) for header, name in names if uses(example, name)}


def main() -> None:
    headers = sorted((ROOT / "include").rglob("*.hpp"))
    reference = Reference(Library(headers))
    code = " ".join(re.findall(r"`([^`]*)`", (ROOT / "docs/api.md").read_text()))
    index = set(re.findall(r"operator\S|\w+", code))
    faults, total = reference.faults, 0
    for header in headers:
        # The first of several overloads speaks for all.
        for name, commented in dict(reversed(list(public_names(header)))).items():
            total += 1
            where = f"{header.relative_to(ROOT)}: {name}"
            if not commented:
                faults.append(f"{where} has no comment")
            if name not in index:
                faults.append(f"{where} is not in the index of docs/api.md")
            if (header, name) not in reference.signed:
                faults.append(f"{where} has no signature in docs/api/")
            elif (header, name) not in reference.exemplified:
                faults.append(f"{where} has no example beside its signature in docs/api/")
    if faults or total == 0:
        sys.exit("\n".join(faults))
    print(f"{total} public names")


if __name__ == "__main__":
    main()
