"""Links lead somewhere, and the manual names all that is public and nothing that is not."""

import re
from urllib.parse import unquote, urlsplit

import pytest
import typer
from support.manual import PAGES, ROOT, Page

import nnkiln
from nnkiln import litert
from nnkiln.cli.app import app
from nnkiln.llm.chat import Chat

COMMANDS = typer.main.get_command(app).commands
REFERENCE = Page(ROOT / "docs/cli.md")


def options_in(text):
    return set(re.findall(r"(?<![\w#-])--[a-z][\w-]*", text))


def is_among(command, users):
    return (command in users.removeprefix("all but ").split(", ")) != users.startswith("all")


def options_of(command):
    return {name for parameter in COMMANDS[command].params for name in parameter.opts if name.startswith("--")}


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_links_lead_to_files_and_headings(page):
    for link in (link for link in map(urlsplit, page.links()) if not link.scheme):
        target = page.path.parent / unquote(link.path) if link.path else page.path
        assert target.exists(), link.geturl()
        assert not link.fragment or link.fragment in Page(target).anchors(), link.geturl()


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_paths_in_the_text_exist(page):
    for span in page.spans():
        if re.fullmatch(r"(benchmarks|docs|examples|src|tests|tools)/[\w./]*", span):
            assert (ROOT / span).exists()


def test_the_readme_links_to_every_page():
    linked = {urlsplit(link).path for link in Page(ROOT / "README.md").links()}
    assert {str(page) for page in PAGES if page.path.parent.name == "docs"} <= linked


@pytest.mark.parametrize("command", COMMANDS)
def test_the_command_reference_has_just_the_commands_options(command):
    """An option is in a table: that of the command's own section, or the shared one, beside the command's name."""
    shared = re.findall(r"^\| (`-.*?) \| (.*?) \|", REFERENCE.section("Shared options"), re.MULTILINE)
    cells = [options for options, users in shared if is_among(command, users)]
    cells += re.findall(r"^\| (`-.*?) \|", REFERENCE.section(command), re.MULTILINE)
    assert options_in(" ".join(cells)) == options_of(command)


def test_the_manual_names_every_environment_variable_and_no_other():
    pattern = r"NNKILN_(?!TEST_)[A-Z_]*[A-Z]\b"
    sources = "".join(path.read_text("utf-8") for path in (ROOT / "src").rglob("*.py"))
    assert set(re.findall(pattern, REFERENCE.section("Environment"))) == set(re.findall(f'"({pattern})"', sources))


@pytest.mark.parametrize(
    ("page", "public"),
    [
        ("language-models", dir(nnkiln.LanguageModel) + dir(Chat)),
        ("python", nnkiln.__all__),
        ("python", dir(nnkiln.Network)),
        ("litert", litert.__all__ + dir(litert.Interpreter)),
    ],
)
def test_the_python_references_name_all_that_is_public(page, public):
    code = " ".join(Page(ROOT / f"docs/{page}.md").spans())
    assert {name for name in public if not name.startswith("_")} <= set(re.findall(r"\w+", code))
