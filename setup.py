"""Packaging. The metadata is in pyproject.toml; this adds the folders that `haat init` copies."""

from setuptools import find_packages, setup

TEMPLATES = {f"haat_arch.templates.{name}": name for name in ("options", "datasets")}

setup(
    packages=[*find_packages(include=["haat_arch*"]), *TEMPLATES],
    package_dir={"haat_arch": "haat_arch", **TEMPLATES},
    package_data={
        "haat_arch": ["py.typed", "demo.yml", "weights/*.safetensors"],
        "haat_arch.templates.options": ["*.yml"],
        "haat_arch.templates.datasets": ["README.md"],
    },
    include_package_data=False,
)
