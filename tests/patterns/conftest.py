import pytest

from dsa_compile.compiler.options import Options
from tests.compiler.programs import _accepting_chooser


@pytest.fixture
def any_kernel(monkeypatch):
    monkeypatch.setattr(Options, "chooser", _accepting_chooser)
