import json

import pytest
from click.testing import CliRunner

from store.cli import main


class Command:
    """``transcript-store`` on one database."""

    def __init__(self, target):
        self.target = target

    def run(self, *arguments, **options):
        given = ["--db", self.target, *map(str, arguments)]
        return CliRunner().invoke(main, given, catch_exceptions=False, **options)

    def __call__(self, *arguments, **options):
        result = self.run(*arguments, **options)
        assert result.exit_code == 0, result.stderr
        return result.stdout

    def json(self, *arguments):
        return json.loads(self(*arguments, "--json"))

    def error(self, *arguments, **options):
        result = self.run(*arguments, **options)
        assert result.exit_code == 1
        return result.stderr


@pytest.fixture
def cli(target):
    return Command(target)


@pytest.fixture
def on_sqlite(tmp_path):
    return Command(str(tmp_path / "store.db"))
