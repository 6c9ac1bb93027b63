"""`Twin`, the public Python interface to one patient's timeline."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from twin.core.errors import InputError
from twin.core.progress import ProgressCallback, ignore_progress
from twin.core.scan import Observation
from twin.core.state import Proposal, State
from twin.core.treatment import SameDayScan, Treatment
from twin.engine.dates import (
    DateLike,
    parse_date,
    resolve_day,
    shift_index,
    validate_days,
    with_day_zero,
)
from twin.engine.enrolment import merge_treatments
from twin.engine.forecast import (
    IssuedForecast,
    commit_forecast,
    get_initial_state,
    make_forecast,
    validate_horizon,
)
from twin.engine.lookup import (
    find_visit,
    make_unknown_patient_error,
    require_evaluable_visits,
    require_index,
    require_visits,
)
from twin.engine.model_selection import ModelSelection
from twin.engine.pinning import list_unavailable_weights, set_pinned
from twin.engine.plugins import PluginSpec
from twin.engine.recomputation import commit_index, recompute_and_commit, recompute_and_recheck
from twin.engine.state_cache import StateCache
from twin.engine.upgrade import select_installed_models, select_rebuild_models, upgrade_models
from twin.response.types import Criteria, MeasurementMethod, ResponseRegion
from twin.review.review import Review, build_review
from twin.review.summary import TwinSummary, build_summary
from twin.stores.catalog import list_patients, resolve_patient_path, resolve_store_directory
from twin.stores.schema.records import Enrolment, TwinIndex
from twin.stores.schema.serialization import read_index, read_observation
from twin.stores.zarr.timeline import Snapshot, Timeline

# These are slow to import. Annotations quote them, so that `inspect.signature` and `help` work.
if TYPE_CHECKING:
    import xarray

    from twin.engine.ingest.listed_visit import ListedVisit
    from twin.engine.ingest.types import IngestResult, VisitInput
    from twin.stores.export.nifti import ExportSpace


class Twin:
    """A handle on one patient's timeline. Create it with `Twin.open` or `Twin.all`.

    Each method that changes the timeline makes one atomic commit, or none if it raises. A method
    that reads a damaged array raises `DamageError`.

    If such a method needs a model whose installed weights have changed, its commit also upgrades
    the twin, unless that is pinned. Other methods never change the twin.

    A model argument is a plug-in name, "name:argument", or the path of a file for the role's
    default plug-in. A date is a `datetime.date` or "YYYY-MM-DD".

    Attributes:
        patient: The patient ID.
        path: The twin's `.zarr` directory, which exists after the first commit.
    """

    def __init__(
        self, patient: str, path: Path, progress: ProgressCallback = ignore_progress
    ) -> None:
        self.patient = patient
        self.path = path
        self._timeline = Timeline(path)
        self._state_cache = StateCache()
        self._progress = progress

    @classmethod
    def open(
        cls,
        patient: str,
        store: str | Path | None = None,
        *,
        progress: ProgressCallback = ignore_progress,
    ) -> Twin:
        """Return a handle on a new or existing twin. Nothing is created until the first commit.

        Args:
            patient: The patient ID, which also names the twin's directory.
            store: The directory that holds the twins. Defaults to `$TWIN_STORE`, else `./twins`.
            progress: Receives a message at each stage of a long operation.

        Raises:
            InputError: If `patient` is not a valid patient ID.
        """
        return cls(patient, resolve_patient_path(resolve_store_directory(store), patient), progress)

    @classmethod
    def all(cls, store: str | Path | None = None) -> list[Twin]:
        """Return a handle on every twin in a store.

        Args:
            store: The directory that holds the twins. Defaults to `$TWIN_STORE`, else `./twins`.
        """
        store_directory = resolve_store_directory(store)
        return [
            cls(patient, store_directory / f"{patient}.zarr")
            for patient in list_patients(store_directory)
        ]

    def __repr__(self) -> str:
        return f"Twin.open({self.patient!r}, store={str(self.path.parent)!r})"

    def ingest(
        self,
        session: "str | Path | VisitInput | ListedVisit",
        *,
        day: int | None = None,
        date: DateLike | None = None,
        day_zero: DateLike | None = None,
        labels: str | None = None,
        visit: str | None = None,
        series: str | Mapping[str, int | None] | None = None,
        same_patient: bool = False,
        override_checks: Sequence[str] = (),
        observer: PluginSpec | None = None,
        model: PluginSpec | None = None,
        assimilation: PluginSpec | None = None,
        rule: PluginSpec | None = None,
    ) -> "IngestResult":
        """Add a visit, or date or correct an existing one, and recompute every later state.

        Args:
            session: A directory of NIfTI or DICOM files, a zip of DICOM, or a cohort's visit.
            day: Days since the twin's day zero. Defaults to the session's own day or date.
            date: The date of the scan, as an alternative to `day`.
            day_zero: The date of day 0.
            labels: The label scheme of the session's mask.
            visit: The ID of the visit to replace, if the session does not identify it.
            series: DICOM series numbers by sequence, as in {"t1c": 9, "t2w": None}.
            same_patient: Accept a scan whose anatomy does not match the twin's, or another
                twin's export.
            override_checks: The names of quality checks whose failure becomes a warning.
            observer: The observer that labels this visit, and the default of a new twin.
            model: The process model of a new twin.
            assimilation: The assimilator of a new twin.
            rule: A file from `twin tune` with OASA's tiers, for a new twin.

        Returns:
            The visit's summary, with its `id`, `volumes_ml`, `innovation` and `outcome`.

        Raises:
            InputError: If the session is refused, or a model differs from an existing twin's.
            TwinError: If a plug-in returns an invalid result.
        """
        # The loaders are slow to import, and `twin show` does not need them.
        from twin.engine.ingest.pipeline import ingest_visit
        from twin.engine.ingest.types import IngestRequest

        request = IngestRequest(
            session=session,
            day=day,
            date=date,
            day_zero=day_zero,
            labels=labels,
            visit_id=visit,
            series=series,
            same_patient=same_patient,
            override_checks=tuple(override_checks),
            model_selection=ModelSelection(observer, model, assimilation, rule),
        )
        return ingest_visit(self._timeline, request, self._state_cache, self._progress)

    def forecast(
        self,
        days: int = 90,
        *,
        model: PluginSpec | None = None,
        assimilation: PluginSpec | None = None,
        rule: PluginSpec | None = None,
        calibration: str | Path | None = None,
        out: str | Path | None = None,
        keep: bool = True,
    ) -> IssuedForecast:
        """Forecast the tumour from the latest evaluable visit.

        `model`, `assimilation`, `rule` and `calibration` apply to this forecast only. They change
        neither the twin's models nor its stored states.

        Args:
            days: The horizon, in days after the latest evaluable visit. At least 1.
            model: The process model. Defaults to the twin's.
            assimilation: The assimilator. Defaults to the twin's.
            rule: A file from `twin tune` with OASA's tiers.
            calibration: A file from `twin calibrate`. Defaults to the bundled calibration.
            out: A directory for the NIfTI maps, `forecast.png` and `forecast.json`.
            keep: Whether to store the forecast in the timeline, so that a later visit scores it.

        Returns:
            The maps on the twin's grid, with `intervals_ml`, `tier` and `caveats`.

        Raises:
            InputError: If the twin has no visit, `days` is invalid, a model or file cannot be
                loaded, or the assimilator does not support the process model.
            TwinError: If a plug-in returns an invalid result.
        """
        days = validate_horizon(days)
        model_selection = ModelSelection(None, model, assimilation, rule)

        def issue_forecast(store: Snapshot, index: TwinIndex) -> IssuedForecast:
            issued = make_forecast(
                store, index, self._state_cache, days, model_selection, self._progress, calibration
            )
            if out is not None:
                issued.write_files(out)
            return issued

        if not keep:
            return self._timeline.read_with_retry(
                lambda store: issue_forecast(store, require_visits(store, self.path))
            )
        with self._timeline.begin_transaction() as store:
            index = require_visits(store, self.path)
            if select_installed_models(index, model_selection) != model_selection:
                index = upgrade_models(index, self._progress)
                index = recompute_and_recheck(store, index, self._state_cache, self._progress)
            issued = issue_forecast(store, index)
            commit_forecast(store, index, issued)
            return issued

    def treat(
        self,
        kind: str,
        *,
        day: int | None = None,
        date: DateLike | None = None,
        end_day: int | None = None,
        note: str = "",
        day_zero: DateLike | None = None,
        remove: bool = False,
        same_day_scan: SameDayScan | None = None,
    ) -> Treatment:
        """Record or remove a past or planned treatment, and recompute the states that it affects.

        A record with the same `kind`, day and `note` is replaced.

        Args:
            kind: One of `twin.core.treatment.TREATMENT_KINDS`, such as "surgery".
            day: The first day of the treatment, in days since the twin's day zero.
            date: The first date of the treatment, as an alternative to `day`.
            end_day: The last day of a course of treatment.
            note: Free text, such as the drug or the dose.
            day_zero: The date of day 0.
            remove: Whether to remove every treatment of this `kind` and day instead.
            same_day_scan: For surgery, whether the scans on its day are "preoperative" or
                "postoperative", or "between" if it follows only the first of them. By default
                this is inferred from their labels.

        Returns:
            The treatment that the arguments describe, with its day resolved.

        Raises:
            InputError: If an argument is invalid, neither `day` nor `date` is given, `date`
                cannot be converted to a day, or `remove` matches no treatment.
        """
        with self._timeline.begin_transaction() as store:
            old_index = read_index(store)
            index, day = resolve_day(
                with_day_zero(old_index, parse_date(day_zero)), day, parse_date(date)
            )
            if day is None:
                raise InputError(f"The {kind} treatment has no start day. Give --day or --date.")
            end_day = None if end_day is None else validate_days(end_day)
            treatment = Treatment(kind, day, end_day, note, same_day_scan)
            matching = {t for t in index.treatments if (t.kind, t.day) == (kind, day)}
            if remove and not matching:
                raise InputError(
                    f"No {kind} starts on day {day}, so none can be removed. Run `twin show` to "
                    "list the treatments."
                )
            retained = {*index.treatments} - {t for t in matching if remove or t.note == note}
            if same_day_scan:  # It overrides the value on other records of this operation.
                retained = {
                    replace(t, same_day_scan=None) if t in matching else t for t in retained
                }
            index = index.with_treatments(retained if remove else {*retained, treatment})
            recompute_and_commit(store, index, self._state_cache, self._progress)
            return treatment

    def record_enrolment(
        self, enrolment: Enrolment, *, day_zero: DateLike | None = None, offset_days: int = 0
    ) -> None:
        """Replace the twin's cohort metadata, and the treatments that came with it.

        Changes that `treat` made are kept, as in `merge_treatments`.

        Args:
            enrolment: The cohort's metadata and treatments for this patient.
            day_zero: The date of day 0, which replaces the twin's.
            offset_days: Added to each day that the twin already has.

        Raises:
            InputError: If `day_zero` is invalid.
        """
        with self._timeline.begin_transaction() as store:
            index = shift_index(read_index(store), offset_days)
            index = index.with_treatments(merge_treatments(index, enrolment.treatments))
            index = index.model_copy(
                update={"enrolment": enrolment, "day_zero": parse_date(day_zero) or index.day_zero}
            )
            recompute_and_commit(store, index, self._state_cache, self._progress)

    def rebuild(
        self,
        *,
        observer: PluginSpec | None = None,
        model: PluginSpec | None = None,
        assimilation: PluginSpec | None = None,
        rule: PluginSpec | None = None,
    ) -> TwinSummary:
        """Change the twin's models, and recompute the observations and states that depend on them.

        A model that is not given keeps its name and argument, and moves to its installed version
        unless the twin is pinned. Superseded labels, issued forecasts and their scores are kept.

        Args:
            observer: The new default observer. Supplied masks still take precedence.
            model: The new process model.
            assimilation: The new assimilator.
            rule: A file from `twin tune` with OASA's tiers.

        Returns:
            The summary of the rebuilt twin.

        Raises:
            InputError: If the twin has no visit, a model cannot be loaded or refuses a visit, or
                the assimilator does not support the process model.
            TwinError: If a plug-in returns an invalid result.
        """
        model_selection = ModelSelection(observer, model, assimilation, rule)
        with self._timeline.begin_transaction() as store:
            index = select_rebuild_models(require_visits(store, self.path), model_selection)
            index = recompute_and_commit(store, index, self._state_cache, self._progress)
            return build_summary(store, index, self.patient)

    def pin_weights(self, *, remove: bool = False) -> list[str]:
        """Prevent upgrades, and copy the twin's bundled weights into the store.

        Args:
            remove: Whether to allow upgrades again instead.

        Returns:
            The names of the models whose weights are no longer bundled, and so were not copied.

        Raises:
            InputError: If the twin does not exist.
        """
        with self._timeline.begin_transaction() as store:
            index = require_index(store, self.path)
            index = set_pinned(store.store_directory, index, pinned=not remove)
            commit_index(store, index)
            return list_unavailable_weights(index)

    def remove(self, visit: str | None = None) -> None:
        """Permanently delete one visit, or the whole twin.

        Args:
            visit: The ID of the visit to delete, with the forecasts issued from it. Later states
                are recomputed. None deletes the whole twin.

        Raises:
            InputError: If the twin or the visit does not exist.
        """
        if visit is None:
            if not self._timeline.delete_twin():
                raise make_unknown_patient_error(self.path)
            return
        with self._timeline.begin_transaction() as store:
            old_index = require_index(store, self.path)
            index = old_index.without_visit(find_visit(old_index, visit))
            recompute_and_commit(store, index, self._state_cache, self._progress)

    def summary(self) -> TwinSummary:
        """Return the twin's visits, treatments, models and forecasts, without reading voxels.

        Raises:
            InputError: If the twin does not exist.
        """
        store = self._timeline.load_snapshot()
        return build_summary(store, require_index(store, self.path), self.patient)

    def review(
        self,
        *,
        region: ResponseRegion | None = None,
        criteria: Criteria = "rano-2.0",
        measurement: MeasurementMethod = "volume",
    ) -> Review:
        """Return the summary with the lesion tracks, response assessment and forecast scores.

        Args:
            region: The only region on which to assess response: "enhancing" or "whole". By
                default the assessment selects it.
            criteria: "rano-2010" also counts T2/FLAIR growth and non-measurable disease.
            measurement: "volume", or "area" for the target lesions' summed diameter products.

        Raises:
            InputError: If the twin does not exist.
        """
        store = self._timeline.load_snapshot()
        return build_review(
            store, require_index(store, self.path), self.patient, region, criteria, measurement
        )

    def observation(self, visit: str) -> Observation:
        """Return one visit's images and labels, on the twin's grid.

        Args:
            visit: The visit's ID, as in `summary().visits`.

        Raises:
            InputError: If the twin or the visit does not exist.
        """

        def read_visit(store: Snapshot) -> Observation:
            record = find_visit(require_index(store, self.path), visit)
            return read_observation(store, record.scan, record.observation)

        return self._timeline.read_with_retry(read_visit)

    def state(self) -> State:
        """Return the assimilated state after the latest evaluable visit, with read-only arrays.

        Raises:
            InputError: If the twin has no visit.
        """

        def read_state(store: Snapshot) -> State:
            index = require_evaluable_visits(require_visits(store, self.path))
            return self._state_cache.get_state(store, index, index.visits[-1])

        return self._timeline.read_with_retry(read_state)

    def propose(self, days: int) -> Proposal:
        """Return the process model's ungated proposal from the latest state. Nothing is stored.

        Args:
            days: The horizon, in days after the latest evaluable visit. At least 1.

        Returns:
            The proposal on the twin's grid. Its arrays are read-only.

        Raises:
            InputError: If the twin has no visit, `days` is invalid, or the model cannot be loaded.
            TwinError: If the process model returns an invalid proposal.
        """

        def read_and_propose(store: Snapshot) -> Proposal:
            index = require_evaluable_visits(require_visits(store, self.path))
            models, state = get_initial_state(
                store, index, self._state_cache, ModelSelection(), self._progress
            )
            return self._state_cache.get_proposal(models.model, state, validate_horizon(days))

        return self._timeline.read_with_retry(read_and_propose)

    def timeline(self) -> "xarray.Dataset":
        """Return all visits as an xarray dataset, whose voxels are read and verified on demand.

        Returns:
            `labels`, `proxy` and one variable per sequence, with dimensions (visit, x, y, z), and
            `volume_ml` with dimensions (visit, region). A missing image or unknown volume is NaN.

        Raises:
            InputError: If the twin has no visit.
        """
        from twin.stores.export.dataset import build_timeline_dataset

        store = self._timeline.load_snapshot()
        require_visits(store, self.path)
        return build_timeline_dataset(store)

    def export(
        self,
        out: str | Path,
        *,
        space: "ExportSpace" = "source",
        dicom: str | Path | Sequence[str | Path] = (),
        netcdf: bool = False,
        superseded: bool = False,
    ) -> list[str]:
        """Write each visit's labels and proxy as NIfTI, and the measurements as CSV.

        Args:
            out: The output directory. On an error, no file is written to it.
            space: "source" for each visit's original grid, or "twin" for the twin's grid.
            dicom: Directories or zips of DICOM. Each visit whose source series is in one of them
                also gets a DICOM-SEG, which carries that series' patient identifiers.
            netcdf: Whether to also write the `timeline` dataset as `timeline.nc`.
            superseded: Whether to also write the labels that an upgrade or a correction replaced.

        Returns:
            The IDs of the visits in time order. Each names a subdirectory of `out`.

        Raises:
            InputError: If the twin has no visit, `space` is invalid, `out` cannot be used, or a
                path in `dicom` holds no complete source series.
        """
        from twin.engine.output.export import export_twin

        if space not in ("source", "twin"):
            raise InputError(f"space must be 'source' or 'twin'; got {space!r}.")
        require_visits(self._timeline.load_snapshot(), self.path)
        dicom_paths = [dicom] if isinstance(dicom, str | Path) else dicom

        def write_export(store: Snapshot) -> list[str]:
            return export_twin(
                store,
                self.patient,
                Path(out),
                self._progress,
                space=space,
                dicom_paths=[Path(path) for path in dicom_paths],
                netcdf=netcdf,
                superseded=superseded,
            )

        return self._timeline.read_with_retry(write_export)

    def report(
        self,
        out: str | Path,
        *,
        region: ResponseRegion | None = None,
        criteria: Criteria = "rano-2.0",
        measurement: MeasurementMethod = "volume",
    ) -> Review:
        """Write the patient's report as one self-contained HTML file.

        If the twin has no current forecast, the report shows a 90-day forecast that is not stored.

        Args:
            out: The output path, which must end in .html or .htm.
            region: The only region on which to assess response, as in `review`.
            criteria: The response criteria, as in `review`.
            measurement: The measurement method, as in `review`.

        Returns:
            The review that the report shows.

        Raises:
            InputError: If the twin has no visit, or `out` is not a valid path for a report.
        """
        from twin.engine.output.report import write_report

        def review_and_write(store: Snapshot) -> Review:
            index = require_visits(store, self.path)
            review = build_review(store, index, self.patient, region, criteria, measurement)
            write_report(store, index, review, Path(out), self._progress)
            return review

        return self._timeline.read_with_retry(review_and_write)

    def verify(self) -> list[str]:
        """Check every stored array against its digest.

        Returns:
            One message per problem. The list is empty if the twin is intact.

        Raises:
            InputError: If the twin does not exist.
        """
        if not self.path.exists():
            raise make_unknown_patient_error(self.path)
        return self._timeline.verify_integrity()
