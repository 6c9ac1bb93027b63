"""Fitting of a region's volume model: drift and spread regressions, then held-out residuals."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.linear_model import GammaRegressor, HuberRegressor

from twin.core.volume_distribution import QUANTILE_LEVELS
from twin.core.volume_series import VolumeSeries
from twin.forecasters.uncertainty.calibration import (
    CrossValidationFold,
    RegionCalibration,
    compute_series_digests,
)
from twin.forecasters.uncertainty.volume_model import (
    DRIFT_FEATURES,
    SPREAD_FEATURES,
    DriftRegression,
    VolumeHistory,
    VolumeModel,
    compute_features,
    compute_normalized_change,
)

FOLD_COUNT = 5
MIN_PATIENT_COUNT = 15
MIN_PAIR_COUNT = 40
DRIFT_PENALTY = 10.0
SPREAD_PENALTY = 0.02
# The gamma likelihood needs errors above zero.
MIN_ABSOLUTE_ERROR = 0.02

# These defaults apply if a cohort has fewer than `MIN_SURGERY_COUNT` operations. Resection removed
# 91% of the tumour on average in 46 glioblastomas (J Neurosurg 117:851). Removing the core leaves a
# median 54% of the whole tumour in 44 pre-operative BraTS cases.
DEFAULT_RESIDUAL_FRACTION = {"enhancing": 0.09, "whole": 0.54}
MIN_SURGERY_COUNT = 10
POSTOPERATIVE_DAYS = 30


@dataclass(frozen=True)
class _VolumeTransition:
    """The volume change from the last visit of `history` to the next visit, `days` later.

    `surgery_days_ago` counts back from that next visit. It is None if no surgery intervened.
    """

    person: str
    history: VolumeHistory
    days: int
    after_ml: float
    surgery_days_ago: int | None

    @property
    def before_ml(self) -> float:
        return self.history[-1][1]

    @property
    def change(self) -> float:
        return compute_normalized_change(self.before_ml, self.after_ml, self.days)


def fit_region(
    series_by_person: Mapping[str, Sequence[VolumeSeries]],
    region: str,
    *,
    name: str,
    credit: str | None,
) -> RegionCalibration | None:
    """Fit the volume model of `region`, and one model for each cross-validation fold.

    Args:
        series_by_person: Each person's series. A person with two patient IDs has two.
        region: "enhancing" or "whole".
        name: The name of the cohort, which is recorded as `fitted_on`.
        credit: The attribution of the cohort's data.

    Returns:
        None if fewer than `MIN_PATIENT_COUNT` persons or `MIN_PAIR_COUNT` transitions show a
        change. Constant volumes, as when nothing enhances, would give zero-width intervals.
    """
    transitions = [
        transition
        for person in series_by_person
        for series in series_by_person[person]
        for transition in _iterate_transitions(person, series, region)
    ]
    intervals_days = [
        transition.days for transition in transitions if transition.surgery_days_ago is None
    ]
    fitted_persons = {
        transition.person for transition in transitions if transition.surgery_days_ago is None
    }
    changing = [
        transition
        for transition in transitions
        if transition.surgery_days_ago is None and transition.change
    ]
    if (
        len({transition.person for transition in changing}) < MIN_PATIENT_COUNT
        or len(changing) < MIN_PAIR_COUNT
    ):
        return None
    folds = []
    for held_out in _assign_folds(transitions):
        model = _fit_volume_model(
            [transition for transition in transitions if transition.person not in held_out], region
        )
        digests = {
            digest
            for person in held_out
            for series in series_by_person[person]
            for digest in compute_series_digests(series)
        }
        folds.append(CrossValidationFold(model=model, marks=tuple(sorted(digests))))
    min_days, max_days = np.quantile(intervals_days, (0.025, 0.975), method="nearest")
    return RegionCalibration(
        fitted_on=name,
        credit=credit,
        patients=len(fitted_persons),
        pairs=len(intervals_days),
        horizon_days=(min_days, max_days),
        operations=len(_compute_residual_fractions(transitions)),
        model=_fit_volume_model(transitions, region),
        folds=tuple(folds),
    )


def _iterate_transitions(
    person: str, series: VolumeSeries, region: str
) -> Iterator[_VolumeTransition]:
    for history, days, target in series.iterate_visit_pairs():
        after_ml = target.volumes_ml.get(region)
        if after_ml is not None and history.visits[-1].volumes_ml.get(region) is not None:
            surgery_days_ago = min(
                (
                    days - surgery_day
                    for surgery_day in history.get_days_until_surgeries()
                    if surgery_day <= days
                ),
                default=None,
            )
            if target.after_surgery and surgery_days_ago is None:
                # An undated resection measures neither growth nor the residual fraction.
                continue
            yield _VolumeTransition(
                person, history.get_volumes_since_surgery(region), days, after_ml, surgery_days_ago
            )


def _assign_folds(transitions: Sequence[_VolumeTransition]) -> list[set[str]]:
    """Assign persons to folds round-robin.

    Those with non-surgical transitions come first, so that every fold contains some.
    """
    nonsurgical_persons = {
        transition.person for transition in transitions if transition.surgery_days_ago is None
    }
    persons = sorted(
        {transition.person for transition in transitions},
        key=lambda p: (p not in nonsurgical_persons, p),
    )
    return [set(persons[fold::FOLD_COUNT]) for fold in range(FOLD_COUNT)]


def _fit_volume_model(transitions: Sequence[_VolumeTransition], region: str) -> VolumeModel:
    nonsurgical = [transition for transition in transitions if transition.surgery_days_ago is None]
    residuals = []
    for held_out in _assign_folds(nonsurgical):
        regression = _fit_regression(
            [transition for transition in nonsurgical if transition.person not in held_out]
        )
        for transition in (
            transition for transition in nonsurgical if transition.person in held_out
        ):
            drift, spread = regression.predict_drift_and_spread(transition.history)
            residuals.append((transition.change - drift) / spread)
    residual_fractions = _compute_residual_fractions(transitions)
    return VolumeModel(
        **dict(_fit_regression(nonsurgical)),
        # The Weibull plotting positions, p (n + 1), give the conformal quantiles.
        errors=tuple(np.quantile(residuals, QUANTILE_LEVELS, method="weibull").round(3).tolist()),
        largest_gain_ml=round(
            max(0, *(transition.after_ml - transition.before_ml for transition in nonsurgical)), 1
        ),
        kept_by_surgery=min(round(float(np.median(residual_fractions)), 3), 1)
        if residual_fractions
        else DEFAULT_RESIDUAL_FRACTION[region],
    )


def _fit_regression(transitions: Sequence[_VolumeTransition]) -> DriftRegression:
    """Alternate the drift and spread fits twice, weighting the drift by the inverse spread."""
    features = np.array([compute_features(transition.history) for transition in transitions])
    spread_features = features[:, 1 : len(SPREAD_FEATURES)]
    changes = np.array([transition.change for transition in transitions])
    drift = HuberRegressor(alpha=DRIFT_PENALTY, fit_intercept=False, max_iter=1000)
    spread = GammaRegressor(alpha=SPREAD_PENALTY)
    spreads = np.ones(len(transitions))
    for _ in range(2):
        drift.fit(features / spreads[:, None], changes / spreads)
        spread.fit(spread_features, np.abs(changes - drift.predict(features)) + MIN_ABSOLUTE_ERROR)
        spreads = spread.predict(spread_features)
    log_spread = np.append(spread.intercept_, spread.coef_)
    return DriftRegression(
        drift=dict(zip(DRIFT_FEATURES, drift.coef_.round(3).tolist(), strict=True)),
        log_spread=dict(zip(SPREAD_FEATURES, log_spread.round(3).tolist(), strict=True)),
    )


def _compute_residual_fractions(transitions: Sequence[_VolumeTransition]) -> list[float]:
    """Return each operation's early residual volume fraction, or [] below `MIN_SURGERY_COUNT`."""
    fractions = [
        transition.after_ml / transition.before_ml
        for transition in transitions
        if transition.surgery_days_ago is not None
        and transition.surgery_days_ago <= POSTOPERATIVE_DAYS
        and transition.before_ml
    ]
    return fractions if len(fractions) >= MIN_SURGERY_COUNT else []
