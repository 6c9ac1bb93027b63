"""The calibration file: each region's volume model and its provenance, stored as JSON."""

from functools import cache
from pathlib import Path
from typing import Literal, Self

import xxhash
from pydantic import Field, ValidationError

from twin.core.errors import InputError
from twin.core.schema import Record, format_validation_error
from twin.core.volume_distribution import FORECAST_REGIONS, VolumeDistribution
from twin.core.volume_series import VolumeSeries
from twin.forecasters.uncertainty.volume_model import VolumeModel

DEFAULT_CALIBRATION_PATH = Path(__file__).parent / "weights" / "calibration.json"
MAX_CALIBRATION_BYTES = 2**26


class CrossValidationFold(Record):
    """A model fitted without one fold. `marks` holds the series digests of the fold's patients."""

    model: VolumeModel
    marks: tuple[str, ...]


class RegionCard(Record):
    """The provenance of a region's volume model.

    `horizon_days` spans the central 95% of the visit intervals in the training data.
    """

    fitted_on: str
    credit: str | None
    patients: int
    pairs: int
    horizon_days: tuple[int, int]
    operations: int = Field(
        description="The number of operations that `kept_by_surgery` was estimated from. "
        "If it is 0, a default is assumed."
    )


class RegionCalibration(RegionCard):
    """A region's volume model, and the models fitted without each fold of its patients."""

    model: VolumeModel
    folds: tuple[CrossValidationFold, ...]

    def find_held_out_fold(self, digests: set[str]) -> CrossValidationFold | None:
        """Return the fold that holds out the patient with any of `digests`, or None."""
        return next((fold for fold in self.folds if not digests.isdisjoint(fold.marks)), None)


class Calibration(Record):
    """The calibrated volume models of the enhancing tumour and the whole tumour."""

    format: Literal[1] = 1
    enhancing: RegionCalibration
    whole: RegionCalibration

    @classmethod
    def load_or_default(cls, path: str | Path | None = None) -> Calibration:
        """Load the calibration at `path`, or the bundled calibration if `path` is None.

        Raises:
            InputError: The file is unreadable, too large or invalid.
        """
        return _load_default_calibration() if path is None else _read_calibration(Path(path))

    @property
    def regions(self) -> dict[str, RegionCalibration]:
        return {"enhancing": self.enhancing, "whole": self.whole}

    @property
    def fitted_on(self) -> str:
        if self.enhancing.fitted_on == self.whole.fitted_on:
            return self.whole.fitted_on
        return " and ".join(
            f"{calibration.fitted_on} ({region})" for region, calibration in self.regions.items()
        )

    def predict_distribution(self, series: VolumeSeries) -> VolumeDistribution:
        """Return the distribution of each region whose volume is known at the latest visit."""
        latest_volumes_ml = series.visits[-1].volumes_ml
        known_regions = {
            region: calibration
            for region, calibration in self.regions.items()
            if latest_volumes_ml.get(region) is not None
        }
        return VolumeDistribution(
            {
                region: calibration.model.predict_segments(series, region)
                for region, calibration in known_regions.items()
            }
        )

    def was_fitted_on(self, series: VolumeSeries) -> bool:
        """Return whether the patient of `series` is in the training data of either region."""
        digests = compute_series_digests(series)
        return any(calibration.find_held_out_fold(digests) for calibration in self.regions.values())

    def exclude_patient(self, series: VolumeSeries) -> Self:
        """Return a copy that uses the models fitted without the patient of `series`, if any."""
        digests = compute_series_digests(series)
        held_out = {
            region: calibration.model_copy(update={"model": fold.model})
            for region, calibration in self.regions.items()
            if (fold := calibration.find_held_out_fold(digests))
        }
        return self.model_copy(update=held_out)


def compute_series_digests(series: VolumeSeries) -> set[str]:
    """Return a digest of each transition in `series`, which identifies the patient under any ID."""
    digests = set()
    for history, days, target in series.iterate_visit_pairs():
        for region in FORECAST_REGIONS:
            before_ml, after_ml = (
                history.visits[-1].volumes_ml.get(region),
                target.volumes_ml.get(region),
            )
            # Transitions from 0 mL to 0 mL are identical in many patients.
            if before_ml is not None and after_ml is not None and (before_ml or after_ml):
                transition = f"{region} {before_ml:.3f} {days} {after_ml:.3f}"
                digests.add(xxhash.xxh3_64_hexdigest(transition.encode()))
    return digests


@cache
def _load_default_calibration() -> Calibration:
    return _read_calibration(DEFAULT_CALIBRATION_PATH)


def _read_calibration(path: Path) -> Calibration:
    remedy = "Pass the calibration.json that `twin calibrate` wrote."
    try:
        if (size_bytes := path.stat().st_size) > MAX_CALIBRATION_BYTES:
            raise InputError(
                f"{path} has {size_bytes} bytes; a calibration has at most "
                f"{MAX_CALIBRATION_BYTES}. {remedy}"
            )
        return Calibration.model_validate_json(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. {remedy}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not a calibration (not UTF-8 text). {remedy}") from error
    except ValidationError as error:
        raise InputError(
            f"{path} is not a calibration ({format_validation_error(error)}). {remedy}"
        ) from error
