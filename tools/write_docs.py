"""Copy the docstrings into docs/api.md, and the scripts into docs/examples.md.

In a page, the text between `<!-- from SOURCE -->` and `<!-- end -->` is replaced. A source is an
exported name, such as `parajax.vmap`, or the path of a script.
"""

import inspect
import re
import textwrap
from pathlib import Path

import parajax

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "docs" / "api.md", ROOT / "docs" / "examples.md"]


def split_sections(docstring):
    """The opening text, and the text of each section, such as `Args:`, by its title."""
    opening, *rest = re.split(r"(?m)^([A-Z][a-z]+):\n", docstring)
    texts = (textwrap.dedent(text).strip() for text in rest[1::2])
    return opening.strip(), dict(zip(rest[::2], texts, strict=True))


def one_line(text):
    return " ".join(text.split())


def entries(section):
    """The `name: meaning` items of a section, whose further lines are indented."""
    pairs = (item.split(": ", 1) for item in re.split(r"\n(?=\S)", section) if item)
    return {name: one_line(meaning) for name, meaning in pairs}


def table(header, rows):
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def signature(name, func):
    """The function as it is called, with no types and no `self`."""
    listed = inspect.signature(func).parameters.values()
    plain = [x.replace(annotation=x.empty) for x in listed if x.name != "self"]
    return name + str(inspect.Signature(plain)).replace("'", '"')


def members(kind):
    """A class's own public methods and properties, each with its meaning."""
    for name, member in vars(kind).items():
        if not name.startswith("_") and (callable(member) or isinstance(member, property)):
            shown = signature(name, member) if callable(member) else name
            yield shown, one_line(inspect.getdoc(member))


def reference(name, thing, heading="##"):
    """The Markdown for an exported function, class or module."""
    opening, sections = split_sections(inspect.getdoc(thing))
    parts = [f"{heading} `{name}`"]
    if inspect.isfunction(thing):
        call = textwrap.fill(signature(f"parajax.{name}", thing), 88, subsequent_indent="    ")
        parts.append(f"```text\n{call}\n```")
    parts.append(opening)

    options = entries(sections.pop("Args", ""))
    attributes = entries(sections.pop("Attributes", ""))
    attributes.update(members(thing) if inspect.isclass(thing) else ())
    for title, meanings in (("Parameter", options), ("Member", attributes)):
        if meanings:
            parts.append(table((title, "Meaning"), [(f"`{k}`", v) for k, v in meanings.items()]))
    if "Returns" in sections:
        parts.append(f"**Returns:** {one_line(sections.pop('Returns'))}")
    for error, cause in entries(sections.pop("Raises", "")).items():
        parts.append(f"**Raises `{error}`:** {cause}")
    if "Example" in sections:
        parts.append(sections.pop("Example"))
    if sections:
        raise ValueError(f"`{name}` has sections that this tool cannot show: {list(sections)}")

    if inspect.ismodule(thing):
        inner = {x: getattr(thing, x) for x in thing.__all__}
        parts += [reference(f"{name}.{k}", v, "###") for k, v in inner.items() if callable(v)]
    text = "\n\n".join(parts).replace(
        "As for `parallelize`", "As for [`parallelize`](#parallelize)"
    )
    return re.sub(r"\]\[parajax\.(\w+)\]", lambda match: f"](#{match[1].lower()})", text)


def content(source):
    if source.endswith(".py"):
        return f"```python\n{(ROOT / source).read_text('utf-8')}```"
    name = source.removeprefix("parajax.")
    return reference(name, getattr(parajax, name))


def updated(page):
    """The text that a page should have."""
    return re.sub(
        r"(?s)(<!-- from (\S+) -->).*?(<!-- end -->)",
        lambda match: "\n\n".join([match[1], content(match[2]), match[3]]),
        page.read_text("utf-8"),
    )


def main():
    for page in PAGES:
        page.write_text(updated(page), "utf-8")


if __name__ == "__main__":
    main()
