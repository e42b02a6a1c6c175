import sys
import warnings

import pytest

from dsa_compile.cli.main import main


@pytest.fixture
def command(monkeypatch, capfd):
    """Runs the command in this process, and gives its status, stdout and stderr."""
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["dsa-compile", *map(str, args)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capfd.readouterr()

    return run
