"""Metadata is in setup.cfg. This adds the checkout's configs/ to the package."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["mpsoftmax", "mpsoftmax.*"]), "mpsoftmax.configs"],
    package_dir={"mpsoftmax": "mpsoftmax", "mpsoftmax.configs": "configs"},
)
