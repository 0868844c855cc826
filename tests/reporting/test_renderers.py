import pickle
import pkgutil
import subprocess
import sys
from importlib import import_module

import marglik as ml
from marglik.reporting import renderers


def test_renderers_resolve_to_functions():
    for module in pkgutil.iter_modules(renderers.__path__):
        table = import_module(f"{renderers.__name__}.{module.name}").RENDERERS
        for target in (target for kinds in table.values() for target in kinds.values()):
            assert callable(pkgutil.resolve_name(f"marglik.reporting.{target}"))


def test_unpickled_result_prints_without_importing_plots_or_templates():
    result = ml.Evidence(-1.0, 0.1)
    code = (
        "import pickle, sys; print(pickle.load(sys.stdin.buffer));"
        "assert not {'matplotlib', 'jinja2'} & set(sys.modules)"
    )
    output = subprocess.check_output(
        [sys.executable, "-Xutf8", "-c", code], input=pickle.dumps(result)
    )
    assert output.decode().splitlines() == repr(result).splitlines()
