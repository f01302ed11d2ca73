"""Puts an export in place whole. It replaces only its own earlier self, unedited."""

import fcntl
import os
import secrets
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ane_train.formats import manifest
from ane_train.formats.io import durable
from ane_train.formats.manifest import Manifest
from ane_train.support.errors import Error

_PARTIAL = ".ane_train_partial_"
_ADVICE = "export to another folder, or delete this one first"


class OccupiedError(Error):
    """The folder holds an export that this one must not replace."""


@dataclass(frozen=True)
class Destination:
    folder: Path
    format: str
    entry: str
    """The file without which no reader opens the export."""
    reserved: Collection[str]
    """Names, which may hold a `*`, under which someone else's file would be lost or read as part of it."""
    maker: Callable[[], str]
    """Gives the manifest's maker, which may take a pass over the weights."""
    is_own: Callable[[str], bool]
    """Says whether an earlier export by that maker is this one's earlier self."""

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """Yields an empty folder whose files move into place if the block succeeds."""
        folder = self.folder
        try:
            if folder.exists() and not folder.is_dir():
                raise Error(f"{folder} is a file; an export needs a folder")
            with _locked(folder):
                self._check_before_writing()
            for parent in (folder, folder.parent):
                _remove_abandoned(parent)
            with _staging_in(folder if folder.exists() else folder.parent) as staging:
                yield staging
                written = self._sealed(staging)
                if not _became(staging, folder):
                    with _locked(folder):
                        self._move_in(staging, written)
        except OSError as error:
            raise Error(f"cannot write {folder}: {error.strerror or error}") from error

    def _check_before_writing(self) -> None:
        folder, earlier = self.folder, Manifest.read(self.folder)
        present = earlier.present_in(folder)
        taken = {path.relative_to(folder).as_posix() for name in self.reserved for path in folder.glob(name)}
        self._refuse_foreign(taken - present)
        if present and earlier.maker:
            self._refuse_another(earlier)

    def _sealed(self, staging: Path) -> Manifest:
        paths = [path for path in staging.rglob("*") if path.is_file()]
        files = {path.relative_to(staging).as_posix(): manifest.checksum(path) for path in paths}
        written = Manifest(self.format, self.maker(), files)
        (staging / manifest.FILE_NAME).write_bytes(written.to_bytes())
        for path in (*paths, staging / manifest.FILE_NAME):
            durable.sync_file(path)
        return written

    def _move_in(self, staging: Path, written: Manifest) -> None:
        folder, earlier = self.folder, Manifest.read(self.folder)
        present = earlier.present_in(folder)
        self._refuse_foreign(written.files.keys() - present)
        found = {name: manifest.checksum(folder / name) for name in sorted(present)}
        self._refuse_loss(
            earlier, {name: found[name] for name in found if found[name] != written.files.get(name)}
        )
        adds_only_a_card = all(name.endswith(".md") for name in written.files.keys() - present)
        if present and not earlier.maker and adds_only_a_card:
            return  # It stays irreplaceable, as a run of that time may stand on it without holding it.
        durable.replace_file(folder / manifest.FILE_NAME, replace(written, replaced=found).to_bytes())
        # The entry goes first and comes back last, so a reader never sees two exports mixed.
        outdated = (present - written.files.keys()) | (present & {self.entry})
        for name in sorted(outdated, key=lambda name: name != self.entry):
            (folder / name).unlink()
            for subfolder in Path(name).parents[:-1]:
                if not any((folder / subfolder).iterdir()):
                    (folder / subfolder).rmdir()
        for name in sorted(written.files, key=lambda name: name == self.entry):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).replace(folder / name)
        (staging / manifest.FILE_NAME).replace(folder / manifest.FILE_NAME)

    def _refuse_loss(self, earlier: Manifest, lost: Mapping[str, str]) -> None:
        """Refuses to lose these files, given with their checksums, unless they are its own and unedited."""
        if not lost:
            return
        if not earlier.maker:
            raise OccupiedError(
                f"{self.folder} holds an export from an older ane_train, which recorded neither its run nor "
                f"its checksums, and this one would lose its {', '.join(lost)}; {_ADVICE}"
            )
        self._refuse_another(earlier)
        edited = [
            name for name in lost if lost[name] not in (earlier.files.get(name), earlier.replaced.get(name))
        ]
        if edited:
            raise OccupiedError(
                f"{self.folder} holds {', '.join(edited)}, edited since it was exported; "
                "export to another folder, or move what you edited out of this one first"
            )

    def _refuse_another(self, earlier: Manifest) -> None:
        if earlier.format != self.format:
            raise OccupiedError(
                f"{self.folder} holds an export in another format, {earlier.format:.20}; {_ADVICE}"
            )
        if not self.is_own(earlier.maker):
            raise OccupiedError(f"{self.folder} holds the export of another run or model; {_ADVICE}")

    def _refuse_foreign(self, names: Collection[str]) -> None:
        if foreign := sorted(name for name in names if os.path.lexists(self.folder / name)):
            raise Error(
                f"{self.folder} already holds {', '.join(foreign)}, which no export wrote; "
                "choose another folder, or remove them first"
            )


def _became(staging: Path, folder: Path) -> bool:
    """Renames `staging` to `folder`, unless that exists: another export may have just made it."""
    try:
        if folder.exists():
            return False
        staging.rename(folder)
    except OSError:
        if not folder.is_dir():
            raise
        return False
    return True


@contextmanager
def _staging_in(parent: Path) -> Iterator[Path]:
    """Makes a hidden folder, whose lock shows that its export is alive."""
    staging = parent / f"{_PARTIAL}{secrets.token_hex(4)}"
    with ExitStack() as stack:
        staging.mkdir(parents=True)
        stack.callback(shutil.rmtree, staging, ignore_errors=True)
        stack.enter_context(_locked(staging))
        yield staging


def _remove_abandoned(parent: Path) -> None:
    """Removes the partial folders of exports that were killed. The system has released their locks."""
    for partial in parent.glob(_PARTIAL + "[0-9a-f]" * 8):
        with suppress(OSError), ExitStack() as stack:
            # An empty one takes no room, and its export may be just about to lock it.
            if any(partial.iterdir()):
                stack.callback(os.close, descriptor := os.open(partial, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(partial)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(OSError):  # it is not there yet, or on a network file system, which can't lock a folder
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
