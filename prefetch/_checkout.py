"""Lets a checkout without symbolic links run, such as Git for Windows makes.

`prefetch/workers` and `prefetch/presets` are then plain files that hold the paths which they should lead to.
"""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path


def _import_through(link: Path) -> None:
    folder = (link.parent / link.read_text().strip()).resolve()
    spec = spec_from_file_location(f"prefetch.{link.name}", folder / "__init__.py")
    assert spec and spec.loader
    package = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(package)
    setattr(sys.modules["prefetch"], link.name, package)


for _link in (Path(__file__).with_name("workers"), Path(__file__).with_name("presets")):
    if _link.is_file():
        _import_through(_link)
