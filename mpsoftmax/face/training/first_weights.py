"""Where `init` and `init_head` lead. Within one run, they lead to the same step's weights."""

from pathlib import Path

from mpsoftmax.convert.labels import find_head
from mpsoftmax.face.training.config import FaceConfig
from mpsoftmax.face.trunks.store import find_stored_model
from mpsoftmax.run.folder import HEAD, TRUNK


def trunk_source(config: FaceConfig) -> Path | None:
    """A run stands for the trunk beside the head, if that comes from the same run."""
    if config.init is None:
        return None
    source, head = Path(config.init).expanduser(), head_source(config)
    if head and _is_model_of(source, head.parent) and (head.parent / TRUNK).is_file():
        return head.parent / TRUNK
    return find_stored_model(source) or source


def head_source(config: FaceConfig) -> Path | None:
    """A run stands for the head beside the trunk, if that comes from the same run."""
    if config.init_head is None:
        return None
    source = Path(config.init_head).expanduser()
    trunk = find_stored_model(Path(config.init).expanduser()) if config.init else None
    if trunk and _is_model_of(source, trunk.parent) and (head := find_head(trunk.parent / HEAD)):
        return head
    return find_head(source)


def files_read(config: FaceConfig) -> tuple[Path, ...]:
    trunk, head = trunk_source(config), head_source(config)
    lists = (Path(name).expanduser() for name in (config.data, config.validation) if name)
    return tuple(filter(None, [trunk, head / "head.json" if head else None, *lists]))


def _is_model_of(run: Path, model: Path) -> bool:
    """By its path, since `best` and `last` may be links to elsewhere."""
    return model.absolute().parent.resolve() == run.resolve()
