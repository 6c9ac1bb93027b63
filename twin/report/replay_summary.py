"""The types of a replay's summary, which the page and the terminal display.

Field names are the keys of summary.json. Tuning, calibration and observer evaluation share
`CohortSummary`.
"""

from typing import Annotated, Any

from pydantic import ConfigDict, Field, PlainSerializer

from twin.assimilation.oasa import OasaRule
from twin.core.schema import Record
from twin.forecasters.uncertainty.calibration import RegionCard

# The digests of the tuning scans are written to rule.json only.
ReportedRule = Annotated[
    OasaRule, PlainSerializer(lambda rule: rule.model_dump(exclude={"tuning_scans"}))
]
_OMITTED_IF_NONE = Field(exclude_if=lambda value: value is None)


class ProblemRecord(Record):
    """A `twin.cohort.types.Problem` in a summary. `reason` is a stable slug."""

    model_config = ConfigDict(from_attributes=True)

    patient: str | None
    visit: str | None
    reason: str
    message: str


class CohortSummary(Record):
    """What every evaluation reports about its cohort.

    Attributes:
        exclusion_counts: The number of `exclusions` for each reason.
        exclusions: The patients, visits and triplets that were not scored.
        failures: Supplied input that could not be used, and jobs that failed.
        problems: The problems found while reading the cohort's files.
    """

    layout: str
    simulated: bool
    exclusion_counts: dict[str, int]
    exclusions: list[ProblemRecord]
    failures: list[ProblemRecord]
    problems: list[ProblemRecord]

    def to_json_document(self) -> dict[str, Any]:
        """Return the content of the summary's JSON file, with the scores before the cohort."""
        cohort_keys = set(CohortSummary.model_fields)
        return self.model_dump(exclude=cohort_keys) | self.model_dump(include=cohort_keys)


class ProtocolSummary(Record):
    """The fields of the replay's `Protocol`, and the other options that affect its scores."""

    name: str
    split: str
    whole_brain: bool
    resample: str
    keep_treated: bool
    include_training: bool
    seed: int


class ModelSummary(Record):
    """The identity of a process model under test."""

    name: str
    preset: str | None
    trained_on: str | None
    fingerprint: str


class TripletCounts(Record):
    """The sample size. Patients who share a scan or an origin count once in `people`."""

    triplets: int
    patients: int
    people: int


class MetricValues(Record):
    """A statistic of each forecast metric. `fp_02` and `fn_02` are in voxels of 1 mm."""

    rmse: float
    dice_02: float
    dice_05: float
    fp_02: float
    fn_02: float
    brier: float


class MethodSummary(MetricValues):
    """A method's mean metrics, over triplets and then over seeds.

    Attributes:
        seed_sd: The population standard deviation over seeds. None for one seed.
        both_empty_02: The number of triplets whose forecast and target are both empty at a proxy
            of 0.2, averaged over seeds. `both_empty_05` is the same at 0.5.
    """

    seed_sd: MetricValues | None
    both_empty_02: float
    both_empty_05: float


class MethodGains(Record):
    """The fraction of persistence's error that a method removes. None if that error is zero."""

    rmse: float | None
    brier: float | None


class MethodComparison(Record):
    """The mean of `method` minus `against`. Its 95% `interval` is None if too few units differ."""

    method: str
    against: str
    metric: str
    difference: float
    interval: tuple[float, float] | None
    verdict: str


class TripletSummary(Record):
    """The scores of the forecast maps. The optional fields are None if no triplet was scored.

    Attributes:
        conclusion: Sentences that compare each method with persistence.
        tiers: The number of OASA forecasts in each tier, over all seeds.
        trajectories: The number of triplets in each category of volume change.
        labelled_by: The number of triplets whose target each observer labelled.
    """

    scored: TripletCounts = TripletCounts(triplets=0, patients=0, people=0)
    conclusion: list[str] = Field(default_factory=list)
    methods: dict[str, MethodSummary] = Field(default_factory=dict)
    gains: Annotated[dict[str, MethodGains] | None, _OMITTED_IF_NONE] = None
    comparisons: list[MethodComparison] = Field(default_factory=list)
    tiers: Annotated[dict[str, int] | None, _OMITTED_IF_NONE] = None
    trajectories: Annotated[dict[str, int] | None, _OMITTED_IF_NONE] = None
    labelled_by: Annotated[dict[str, int] | None, _OMITTED_IF_NONE] = None


class ReliabilityPoint(Record):
    """The fractions of observed volumes below, and at or below, the quantile of this `level`.

    The two differ where the quantile and the volume are both zero.
    """

    level: float
    below: float
    at_or_below: float


class GrowthScores(Record):
    """The mean forecast probability of growth, its observed `share`, and Brier scores.

    `constant_brier` is the score of forecasting `share` for every pair.
    """

    mean_chance: float
    share: float
    brier: float
    constant_brier: float


class RegionVolumeScores(Record):
    """The scores of one region's volume forecasts, over pairs of consecutive visits.

    Attributes:
        coverage: The fraction of volumes inside each interval, keyed by its nominal percentage.
        quantile_score: The mean pinball loss on log(mL + 0.5).
        gain: The fraction of persistence's quantile score that is removed. None if that is zero.
        difference_interval: The 95% interval of the score minus persistence's. None if too few
            patients differ.
    """

    pairs: int
    patients: int
    coverage: dict[str, float]
    quantile_score: float
    persistence_quantile_score: float
    gain: float | None
    difference_interval: tuple[float, float] | None
    verdict: str
    reliability: list[ReliabilityPoint]
    growth: GrowthScores


class VolumeSummary(Record):
    """The scores of the volume forecasts under one calibration.

    Attributes:
        held_out_patients: The number of `patients` in the calibration's own cohort. Each is
            forecast by a fit without them.
        operations: The number of scored pairs that span a recorded operation.
        regions: None for a region without a scored pair.
    """

    patients: int
    held_out_patients: int
    operations: int
    fitted_on: str
    calibration: dict[str, RegionCard]
    regions: dict[str, RegionVolumeScores | None]


class ReplaySettings(Record):
    """What was replayed. For a table of volumes, `models` is empty and `rule` is None."""

    protocol: ProtocolSummary
    models: list[ModelSummary]
    rule: ReportedRule | None


class ReplaySummary(CohortSummary, TripletSummary, ReplaySettings):
    """The content of summary.json."""

    volumes: VolumeSummary
