import pytest
from browser import launch_chromium
from typer.testing import CliRunner

from twin.cli.main import app


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def invoke():
    """Return a function that runs a command in this process, to avoid slow imports."""

    def invoke_command(*arguments, status=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.stdout

    return invoke_command
