"""A visit of an existing twin as input, so that a store can be replayed, copied or trained on."""

import datetime
from dataclasses import dataclass
from pathlib import Path

from twin.core.grid import Grid, Volume
from twin.core.resample import crop_to_nonzero
from twin.engine.lookup import find_visit
from twin.observers.session.discovery import stat_paths
from twin.observers.session.filenames import MASK_ROLE
from twin.observers.session.types import Session
from twin.stores.schema.records import VisitRecord
from twin.stores.schema.serialization import read_index, read_scan
from twin.stores.zarr.timeline import Snapshot, Timeline


@dataclass(frozen=True)
class StoredVisit:
    """A reference to one visit of a twin. It holds no voxels.

    Attributes:
        twin_path: The twin's `.zarr` directory.
        id: The visit's ID in that twin.
        scan_group: The group that holds its arrays.
        roles: Its sequences, and "mask" if it has a supplied mask.
        scheme: The label scheme in which that mask was supplied.
        mask_naming_digest: The digest of that mask's naming pattern, as in `SessionFiles`.
        day: Days since the twin's day zero. None if undated.
        rank: Orders visits that share a day or have none.
        date: Always None: a twin stores days.
        same_patient: Always True: its own twin has accepted it.
        overridden_checks: The quality checks whose failure the user accepts.
    """

    twin_path: Path
    id: str
    scan_group: str
    roles: tuple[str, ...]
    scheme: str | None
    mask_naming_digest: str
    day: int | None
    rank: int
    date: datetime.date | None = None
    same_patient: bool = True
    overridden_checks: tuple[str, ...] = ()

    @classmethod
    def from_record(cls, twin_path: Path, visit: VisitRecord) -> StoredVisit:
        """Refer to `visit` of the twin at `twin_path`."""
        source = visit.source
        return cls(
            twin_path=twin_path,
            id=visit.id,
            scan_group=visit.scan,
            roles=(*source.sequence_digests, *([MASK_ROLE] if MASK_ROLE in source.digests else [])),
            scheme=source.scheme,
            mask_naming_digest=source.naming,
            day=visit.day,
            rank=visit.rank,
            overridden_checks=source.overridden_checks,
        )

    @property
    def location(self) -> Path:
        """Identifies the visit as a session's directory does. Nothing exists at this path."""
        return (self.twin_path / self.id).resolve()

    @property
    def paths_by_role(self) -> dict[str, Path]:
        """The Zarr array of each role."""
        return {role: self.twin_path / self.scan_group / role for role in self.roles}

    @property
    def cache_key_parts(self) -> list[object]:
        """JSON that changes when the visit does. Cached work is keyed by it."""
        sequences = [[role, role] for role in self.roles if role != MASK_ROLE]
        arrays = stat_paths(self.paths_by_role.values())
        settings = [self.scheme, self.mask_naming_digest, self.day, self.rank]
        return [sequences, arrays, *settings, *self.overridden_checks]


def load_stored_visit(stored_visit: StoredVisit) -> Session:
    """Read `stored_visit` as a validated, preprocessed session in its own twin's space.

    Raises:
        InputError: If the twin no longer has the visit.
        DamageError: If an array differs from what was written.
    """

    def read_session(store: Snapshot) -> Session:
        index = read_index(store)
        visit = find_visit(index, stored_visit.id)
        assert index.grid is not None
        scan = read_scan(store, visit.scan, Grid.from_json(index.grid))
        volumes = {name: Volume(image, scan.grid) for name, image in scan.images.items()}
        source = visit.source
        return Session(
            directory=stored_visit.twin_path / visit.id,
            paths=stored_visit.paths_by_role,
            images={name: crop_to_nonzero(volume) or volume for name, volume in volumes.items()},
            source_grid=source.registered_grid,
            digests=source.digests,
            anchor=source.anchor,
            scheme=source.scheme,
            brain_mask_digest=source.brain_mask,
            series_digests=source.series,
            mask=scan.mask,
            is_preprocessed=True,
            preprocessing=source.preprocessing,
            doubtful=source.registration.doubtful,
            realigned=source.realigned,
            quality=source.quality,
            overridden_checks=stored_visit.overridden_checks,
            prior_transform=None if source.transform is None else source.transform_to_twin,
        )

    return Timeline(stored_visit.twin_path).read_with_retry(read_session)
