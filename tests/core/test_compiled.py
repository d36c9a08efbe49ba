import importlib
from importlib.machinery import ExtensionFileLoader
from pathlib import Path

import pytest

from merganser import core

SOURCES = sorted(Path(__file__).parents[2].glob("src/merganser/core/*.pyx"))


@pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.stem)
def test_the_compiled_module_is_what_loaded(source):
    module = importlib.import_module(f"merganser.core.{source.stem}")
    assert isinstance(module.__loader__, ExtensionFileLoader)


def test_each_module_has_a_stub_and_no_python_twin():
    folder = Path(core.__file__).parent
    assert [path.name for path in folder.glob("*.py")] == ["__init__.py"]
    assert {path.stem for path in folder.glob("*.pyi")} == {source.stem for source in SOURCES}
