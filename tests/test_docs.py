import ast
import inspect
import pkgutil
import re
from annotationlib import Format
from pathlib import Path

import pytest
import typer
from phantoms import make_lesion_labels, write_session

import twin.core
from twin import Twin
from twin.cli.main import app

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
PYTHON_PAGES = ("python", "plugins", "response", "store")


def test_documented_python_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_session(tmp_path / "session3", make_lesion_labels(12))
    namespace = {}
    manual = "".join((ROOT / f"docs/{page}.md").read_text() for page in PYTHON_PAGES)
    for block in re.findall(r"```python\n(.*?)```", manual, re.S):
        exec(block, namespace)
    assert namespace["forecast"].target_day == 270
    state = Twin.open("patient042", "twins").state()
    assert namespace["Fading"]("90").propose(state, 90).proxy.sum() == pytest.approx(
        state.proxy.sum() / 2
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documented_commands_options_and_links_exist(page):
    commands = typer.main.get_command(app).commands
    text = page.read_text()
    for name, rest in re.findall(r"(?:^ {4}|`)twin ([a-z]+)([^`\n#]*)", text, re.M):
        options = {o for p in commands[name].params for o in (*p.opts, *p.secondary_opts)}
        assert set(re.findall(r"--[a-z-]+", rest)) <= options
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in list_heading_anchors(target)


def list_heading_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_functions_named_in_contributing_exist_in_their_files():
    text = (ROOT / "CONTRIBUTING.md").read_text()
    rows = re.findall(r"\| `(\w+)` \| `([\w/]+\.py)` \|", text)
    assert rows
    for function_name, path in rows:
        assert f"def {function_name}(" in (ROOT / path).read_text(), (function_name, path)


def parse_api_reference():
    """Return the AST node of each class, function and method in api.md, by qualified name."""
    nodes = {}
    text = (ROOT / "docs/api.md").read_text()
    for module, stub in re.findall(r"```pyi\n# (\S+)\n(.*?)```", text, re.S):
        for node in ast.parse(stub).body:
            nodes[f"{module}.{node.name}"] = node
            for child in node.body:
                if isinstance(child, ast.FunctionDef):
                    nodes[f"{module}.{node.name}.{child.name}"] = child
    return nodes


def format_signature(function):
    """Return the signature as stub source, with `...` for each default that is not a literal."""
    signature = inspect.signature(function, annotation_format=Format.STRING)
    literal_types = (str, int, float, bool, type(None))
    parameters = [
        parameter
        if parameter.default is parameter.empty or type(parameter.default) in literal_types
        else parameter.replace(default=...)
        for parameter in signature.parameters.values()
    ]
    text = signature.replace(parameters=parameters).format(quote_annotation_strings=False)
    return re.sub(r"Annotated\[([^,]*), Field\(.*?\)\]", r"\1", text).replace("Ellipsis", "...")


def test_documented_signatures_match_the_code():
    for name, documented in parse_api_reference().items():
        implementation = pkgutil.resolve_name(name)
        if isinstance(documented, ast.FunctionDef):
            function = getattr(implementation, "__func__", implementation)  # keeps `cls`
            actual = ast.parse(f"def f{format_signature(function)}: ...").body[0]
            assert ast.unparse(documented.args) == ast.unparse(actual.args), name
            assert ast.unparse(documented.returns) == ast.unparse(actual.returns), name


def test_api_reference_covers_every_name_in_twin_core():
    nodes, text = parse_api_reference(), (ROOT / "docs/api.md").read_text()
    for name in twin.core.__all__:
        assert f"twin.core.{name}" in nodes or f"| `{name}` |" in text, name
