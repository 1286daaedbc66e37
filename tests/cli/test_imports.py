"""What needs no torch does not import it, and the lazy package still has every name."""

import ast
import pkgutil

import pytest
from helpers import EXAMPLES, ROOT, run_python

import pylatent

COMMAND = """
    import sys
    from pylatent.cli import main
    try:
        main()
    except SystemExit as exit:
        assert not exit.code, exit.code
    print(sorted({"numpy", "torch"} & sys.modules.keys()))
"""


@pytest.fixture(scope="module")
def store(tmp_path_factory, vae):
    return pylatent.extract(EXAMPLES / "rollouts", vae, tmp_path_factory.mktemp("store")).path


@pytest.mark.parametrize("arguments", ["-h", "--help", "--version", "extract --help", "info -h"])
def test_help_imports_neither_torch_nor_numpy(arguments):
    assert run_python(COMMAND, *arguments.split()).splitlines()[-1] == "[]"


def test_info_and_export_of_a_store_import_no_torch(store, tmp_path):
    for arguments in ["info", store], ["export", store, "--to", "npz", "--out", tmp_path]:
        assert run_python(COMMAND, *arguments).splitlines()[-1] == "['numpy']"


def test_reading_a_store_as_numpy_imports_no_torch(store):
    code = """
        import sys, pylatent
        store = pylatent.open_store(sys.argv[1])
        print(store["mu"][:].shape, store.ids[-1], len(store.episode(1)["actions"]), store.check())
        print("torch" in sys.modules)
    """
    assert run_python(code, store) == "(256, 32) 0001.npz:95 96 None\nFalse\n"


@pytest.mark.parametrize("command", ["extract a --model b --out c", "train a --out b", "verify a"])
def test_a_long_job_says_something_before_torch_is_imported(command):
    code = """
        import os, sys
        sys.stderr = sys.stdout
        sys.addaudithook(lambda event, x: event == "import" and x[0] == "torch" and os._exit(0))
        from pylatent.cli import main
        main()
    """
    assert run_python(code, *command.split()) == "Loading PyTorch\n"


def test_every_name_and_subpackage_is_reachable_after_a_bare_import():
    code = """
        import pylatent
        assert {*pylatent.__all__, "models", "__version__"} <= set(dir(pylatent))
        assert not hasattr(pylatent, "nothing")
        pylatent.kernels.memory.release_idle_blocks, pylatent.kernels.id_numbers
        pylatent.models.BurgessVAE, pylatent.environments
        from pylatent import *
        print(*(name for name in pylatent.__all__ if callable(globals()[name])))
    """
    assert run_python(code).split() == pylatent.__all__


def test_type_checkers_see_the_same_names():
    imports = ast.parse((ROOT / "pylatent/__init__.pyi").read_text()).body
    names = [a.asname for node in imports if node.module for a in node.names]
    assert sorted(names) == sorted([*pylatent.__all__, "__version__"])


def test_every_submodule_is_an_attribute_that_a_star_import_leaves_out():
    names = {module.name for module in pkgutil.iter_modules([str(ROOT / "pylatent")])}
    public = {name for name in names if not name.startswith("_")}
    assert "io" in public
    assert public <= set(dir(pylatent)) - set(pylatent.__all__)


def test_a_name_can_first_be_used_inside_a_compiled_function():
    code = """
        import torch, pylatent
        compiled = torch.compile(lambda x: pylatent.preprocess(x), fullgraph=True, backend="eager")
        print(compiled(torch.full((1, 2, 2, 3), 255, dtype=torch.uint8)).mean().item())
    """
    assert run_python(code) == "1.0\n"
