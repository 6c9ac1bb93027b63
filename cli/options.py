"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option


def _make_option(metavar: str, help: str) -> Any:
    return Option(metavar=metavar, help=help, show_default=False)


Patient = Annotated[str, Argument(help="The patient's ID.")]
OptionalPatient = Annotated[str | None, Argument(help="The patient's ID. Default: all patients.")]
Cohort = Annotated[Path, Argument(help="A directory of patients, a manifest file, or a store.")]
Store = Annotated[
    Path | None, _make_option("DIR", "The store directory. Default: $TWIN_STORE, else ./twins.")
]
Json = Annotated[bool, Option("--json", help="Print only JSON on standard output.")]

Day = Annotated[int | None, _make_option("N", "The day, counted from the patient's day zero.")]
Date = Annotated[
    str | None, _make_option("YYYY-MM-DD", "The calendar date, as an alternative to --day.")
]
DayZero = Annotated[
    str | None, _make_option("YYYY-MM-DD", "The date of day 0, needed to mix --day and --date.")
]

Labels = Annotated[
    str | None,
    _make_option(
        "SCHEME",
        "The label scheme of the masks: brats2024, brats2023, brats2021, decathlon, lumiere, "
        "hd-glio, enhancing, or a mapping such as 1=enhancing,2=flair.",
    ),
]
Series = Annotated[
    str | None, _make_option("MAPPING", "Select DICOM series by number, as in t1c=9,t2w=none.")
]
SamePatient = Annotated[
    bool, Option("--same-patient", help="Accept a scan whose anatomy does not match the twin's.")
]
OverrideChecks = Annotated[
    list[str] | None,
    Option(
        "--override-check",
        metavar="NAME",
        help="Accept input that fails this quality check, such as label-scheme. Repeatable.",
    ),
]
Observer = Annotated[
    str | None,
    _make_option(
        "NAME",
        "The segmentation model: pgsmt, mask, masks-only, a plug-in or a checkpoint. "
        "By default, a supplied mask takes precedence.",
    ),
]
Model = Annotated[
    str | None,
    _make_option(
        "NAME",
        "The process model: segmamba, persistence, dilation, reaction-diffusion, a plug-in or a "
        "checkpoint.",
    ),
]
Assimilation = Annotated[
    str | None,
    _make_option(
        "NAME", "The assimilation method: oasa, direct, open-loop, ensemble or a plug-in."
    ),
]
Rule = Annotated[Path | None, _make_option("FILE", "An OASA rule file from `twin tune`.")]
Calibration = Annotated[
    Path | None, _make_option("FILE", "A volume calibration file from `twin calibrate`.")
]
Splits = Annotated[Path | None, _make_option("FILE", "A table that assigns patients to splits.")]
Seed = Annotated[int, Option(min=0, help="The random seed.")]

Out = Annotated[Path, Option(metavar="DIR", help="The output directory. Reuse it to resume a run.")]
DryRun = Annotated[bool, Option("--dry-run", help="List the cohort's visits, and change nothing.")]
Manifest = Annotated[
    Path | None, _make_option("FILE", "With --dry-run, write an editable .csv or .xlsx manifest.")
]
Workers = Annotated[
    int | None,
    Option(min=1, metavar="N", help="The number of worker processes. Default: one per core."),
]
Scheduler = Annotated[
    str | None, _make_option("ADDRESS", "A Dask scheduler whose workers share this file system.")
]
Models = Annotated[
    list[str] | None,
    Option(
        "--model",
        metavar="NAME",
        help="A process model or checkpoint. Repeat it for several seeds.",
    ),
]
Protocol = Annotated[
    Literal["default", "paper"],
    Option(
        help="The protocol. paper uses the test split, a 128 mm window and a triplet bootstrap."
    ),
]
Split = Annotated[
    Literal["all", "train", "validation", "test"] | None, Option(help="The split to score.")
]
KeepTreated = Annotated[
    bool, Option("--keep-treated", help="Also use triplets in which a treatment starts.")
]
IncludeTraining = Annotated[
    bool, Option("--include-training", help="Also score patients that a model was trained on.")
]
