"""Says which folder holds which package. All other settings are in pyproject.toml.

It does not follow the links in `prefetch/`, since Git for Windows checks them out as plain files.
"""

from setuptools import find_packages, setup

FOLDERS = {"prefetch": "prefetch", "prefetch.workers": "workers", "prefetch.presets": "config"}

subpackages = {f"{package}.{name}" for package, folder in FOLDERS.items() for name in find_packages(folder)}
setup(package_dir=FOLDERS, packages=sorted({*FOLDERS, *subpackages}))
