"""One-to-one matching of a cohort's visits to the visits of a twin."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from twin.engine.ingest.listed_visit import compute_name_key, compute_source_key
from twin.observers.session.types import Session
from twin.stores.schema.records import VisitRecord, VisitSource


@dataclass(frozen=True)
class Candidate:
    """A cohort's visit, with the evidence that can identify it in a twin.

    Attributes:
        name: The visit's name in the cohort.
        day: Its day on the twin's axis. None if undated.
        source: The digests of its location and voxels.
        session: Its session, without the images.
        is_manifest_row: Whether a manifest lists it, as opposed to a directory tree or a store.
        is_named: Whether the manifest's `visit` column gives `name`.
    """

    name: str
    day: int | None
    source: VisitSource
    session: Session
    is_manifest_row: bool
    is_named: bool

    @cached_property
    def is_empty_mask(self) -> bool:
        """Whether it is an empty mask without images, which many visits can share."""
        return not self.session.scan_digests


def count_shared_images(first: VisitSource, second: VisitSource) -> int:
    """Return the number of images that both sources have, under any sequence name."""
    return len({*first.sequence_digests.values()} & {*second.sequence_digests.values()})


def match_by_content(
    candidates: Mapping[int, Candidate], visits: Sequence[VisitRecord]
) -> dict[int, VisitRecord]:
    """Return the visit that has each candidate's voxels, by the key of `candidates`.

    Of two candidates that share an image, only the better match is included.
    """
    scored_pairs = [
        (score, key, visit)
        for (key, candidate), visit in itertools.product(candidates.items(), visits)
        if (score := _score_content(candidate, visit))
    ]
    matches: dict[int, VisitRecord] = {}
    for _, key, visit in sorted(scored_pairs, key=lambda pair: pair[0], reverse=True):
        if key not in matches and _can_match(candidates, matches, key, visit):
            matches[key] = visit
    return matches


def match_visits(
    candidates: Mapping[int, Candidate], visits: Sequence[VisitRecord]
) -> dict[int, VisitRecord]:
    """Match by content, then match each remaining candidate to the visit that it replaces."""
    matches = match_by_content(candidates, visits)
    has_content_match = bool(matches)

    def find_predecessor(key: int) -> VisitRecord | None:
        scores = [_score_identity(candidates[key], visit, has_content_match) for visit in visits]
        matched_ids = {visit.id for visit in matches.values()}
        scored = [(score, visit) for score, visit in zip(scores, visits, strict=True) if score]
        best = max(scored, key=lambda pair: (pair[0], pair[1].id not in matched_ids), default=None)
        return best[1] if best else None

    # If paths were shifted by a row, a row's former visit now belongs to the next row. Following
    # that chain ends at the one visit whose scan is no longer listed.
    for follows_chain, key in itertools.product((False, True), candidates):
        if key in matches:
            continue
        key_by_visit_id = {visit.id: other for other, visit in matches.items()}
        visit = find_predecessor(key)
        while follows_chain and visit and visit.id in key_by_visit_id:
            visit = find_predecessor(key_by_visit_id.pop(visit.id))
        if visit and _can_match(candidates, matches, key, visit):
            matches[key] = visit
    return matches


def _can_match(
    candidates: Mapping[int, Candidate],
    matches: Mapping[int, VisitRecord],
    key: int,
    visit: VisitRecord,
) -> bool:
    return not any(
        matched.id == visit.id
        or count_shared_images(candidates[key].source, candidates[other].source)
        for other, matched in matches.items()
    )


def _has_same_day(candidate: Candidate, visit: VisitRecord) -> bool:
    listed_day = visit.listing.day if visit.listing else visit.superseded_day
    return candidate.day is not None and candidate.day in (visit.day, listed_day)


def _has_same_name(candidate: Candidate, visit: VisitRecord) -> bool:
    return visit.listing is not None and visit.listing.name == compute_name_key(candidate.name)


def _score_content(candidate: Candidate, visit: VisitRecord) -> tuple[int, ...] | None:
    """Return a sortable score if `candidate` has voxels of `visit`, else None."""
    new, old = candidate.source, visit.source
    is_same_day, is_same_name = _has_same_day(candidate, visit), _has_same_name(candidate, visit)
    is_same_location = new.folder == old.folder
    is_identical = compute_source_key(new) == (
        visit.listing.content if visit.listing else compute_source_key(old)
    )
    has_same_mask = "mask" in new.digests and new.digests["mask"] in (
        old.digests.get("mask"),
        old.delivered.get("mask"),
    )
    has_same_id = candidate.name == visit.id  # A copy from another store keeps its ID.
    image_count = count_shared_images(new, old)
    if candidate.is_empty_mask:
        is_match = (is_identical or has_same_mask) and (
            is_same_day or is_same_location or (is_same_name and candidate.is_named)
        )
    else:
        # Two scans may have been given one mask, so it does not outweigh different images.
        has_other_images = bool(new.sequence_digests and old.sequence_digests)
        is_match = is_identical or (has_same_mask and (is_same_day or not has_other_images))
    if not (is_match or image_count or has_same_id):
        return None
    # Equal masks, such as empty ones, are told apart by their files before their days.
    is_same_file = is_identical and is_same_location
    return (
        *(has_same_id, image_count, is_same_file),
        *(is_same_day, is_identical, is_same_location, is_same_name),
    )


def _score_identity(candidate: Candidate, visit: VisitRecord, has_content_match: bool) -> int:
    """Return how strongly `candidate` takes the role of `visit` despite other voxels; 0 if not.

    Without `has_content_match`, the cohort may list only new scans, so more evidence is required.
    """
    is_same_day, is_same_name = _has_same_day(candidate, visit), _has_same_name(candidate, visit)
    is_undated = None in (candidate.day, visit.day)
    is_same_location = candidate.source.folder == visit.source.folder
    has_stable_name = is_same_name and (candidate.is_named or not candidate.is_manifest_row)
    is_unnamed_row = candidate.is_manifest_row and not candidate.is_named
    may_replace_undated = has_content_match or not visit.source.sequence_digests
    evidence = (
        # Only a visit that was imported can be replaced for its day alone.
        is_same_day and visit.listing is not None and (has_content_match or is_unnamed_row),
        is_same_name and candidate.is_named and (has_content_match or is_undated),
        (has_stable_name or is_same_location) and is_undated and may_replace_undated,
        (has_stable_name or is_same_location) and is_same_day,
    )
    return max((rank for rank, holds in enumerate(evidence, start=1) if holds), default=0)
