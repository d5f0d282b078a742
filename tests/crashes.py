"""Every state in which a kill could leave a folder, without killing anything."""

import os
import shutil
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock


@contextmanager
def snapshots(folder):
    """Gives a list that gains a copy of `folder` before each rename or removal, and at the end."""
    copies = []

    def take():
        if Path(folder).exists():
            copies.append(Path(shutil.copytree(folder, f"{folder}-killed-{len(copies)}")))

    def watched(plain):
        def call(*args, **kwargs):
            take()
            return plain(*args, **kwargs)

        return call

    with ExitStack() as stack:
        for name in ("rename", "replace", "unlink", "rmdir"):
            stack.enter_context(mock.patch.object(os, name, watched(getattr(os, name))))
        yield copies
    take()
    assert len(copies) > 2


def contents(folder):
    files = (file for file in Path(folder).rglob("*") if file.is_file())
    return {file.relative_to(folder): file.read_bytes() for file in files}
