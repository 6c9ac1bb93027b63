"""Commands that simulate patients and train networks."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from twin.cli import options
from twin.cli.console import print_json, print_line, show_progress
from twin.cli.formatters.forecast import print_forecast
from twin.cli.formatters.patient import print_visits
from twin.report.formatting import format_count


def run_demo_command(
    directory: Annotated[Path, Argument(metavar="[DIR]", help="The output directory.")] = Path(
        "twin-demo"
    ),
    json: options.Json = False,
) -> None:
    """Ingest, forecast and report on a simulated patient."""
    with show_progress() as progress:
        from twin.simulation.demo import run_demo

        result = run_demo(directory, progress)
    summary = result.twin.summary()
    if json:
        print_json(summary.model_dump(mode="json") | {"report": str(result.report)})
        return
    print_visits("A simulated patient", summary.visits)
    print_forecast(summary.patient, result.forecast.record)
    print_line(f"Open {result.report}. Then try: twin show demo --store {result.twin.path.parent}")


def run_simulate_command(
    out: Annotated[Path, Argument(help="A new directory for the cohort.")],
    source: Annotated[
        Path | None,
        Option(metavar="COHORT", help="Real labelled cases to start from. Default: a template."),
    ] = None,
    splits: options.Splits = None,
    labels: options.Labels = None,
    series: Annotated[int, Option(min=1, help="The number of patients per source case.")] = 3,
    visits: Annotated[int, Option(min=1, max=100, help="The number of visits per patient.")] = 4,
    seed: options.Seed = 0,
    json: options.Json = False,
) -> None:
    """Write a simulated longitudinal cohort with ground-truth labels."""
    with show_progress() as progress:
        from twin.cohort.layouts import read_cohort
        from twin.simulation.cohort import simulate_cohort

        patients = simulate_cohort(
            out,
            source=read_cohort(source, splits=splits) if source else None,
            labels=labels,
            series=series,
            visits=visits,
            seed=seed,
            progress=progress,
        )
    if json:
        print_json({"out": str(out), "simulated": True, "patients": patients})
    else:
        print_line(f"Wrote {format_count(len(patients), 'simulated patient')} in {out}.")


def run_train_command(
    role: Annotated[Literal["observer", "forecaster"], Argument(help="The network to train.")],
    cohort: options.Cohort,
    out: Annotated[Path, Option(metavar="DIR", help="The output directory.")] = Path(
        "twin-training"
    ),
    preset: Annotated[
        Literal["compact", "wide", "paper"],
        Option(help="The network size and training configuration."),
    ] = "compact",
    steps: Annotated[
        int | None, Option(min=1, help="The number of training steps. Default: the preset's.")
    ] = None,
    minutes: Annotated[float | None, Option(min=0.01, help="The time budget in minutes.")] = None,
    patience: Annotated[
        int | None, Option(min=1, help="Stop after this many validations without improvement.")
    ] = None,
    rate: Annotated[float | None, Option(min=1e-9, help="The peak learning rate.")] = None,
    patches: Annotated[
        int | None, Option(min=1, help="The number of patches per batch. Default: the preset's.")
    ] = None,
    patch_size: Annotated[
        int | None,
        Option(help="The patch size, a multiple of 32. Default: the preset's."),
    ] = None,
    cases: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="For the observer: each patient's pre_operative, convention and weight.",
        ),
    ] = None,
    start_from: Annotated[
        str | None, Option("--from", metavar="FILE", help="Fine-tune a checkpoint, or `shipped`.")
    ] = None,
    devices: Annotated[
        int, Option(min=1, help="The number of GPUs or CPU processes per node.")
    ] = 1,
    nodes: Annotated[int, Option(min=1, help="The number of nodes.")] = 1,
    splits: options.Splits = None,
    labels: options.Labels = None,
    trained_on: Annotated[
        str | None, Option(help="A description of the training data, for the model card.")
    ] = None,
    credit: Annotated[str, Option(help="The data attribution, for the model card.")] = "",
    seed: options.Seed = 0,
    json: options.Json = False,
) -> None:
    """Train a network on a cohort's training split. Run it again to resume."""
    with show_progress() as progress:
        from twin.cohort.layouts import read_cohort
        from twin.training.train import train
        from twin.training.trainer import DeviceConfig

        checkpoint = train(
            role,
            read_cohort(cohort, splits=splits),
            out,
            preset=preset,
            start_from=start_from,
            steps=steps,
            minutes=minutes,
            patience=patience,
            rate=rate,
            patches=patches,
            patch_size=patch_size,
            cases=cases,
            machines=DeviceConfig(devices, nodes),
            seed=seed,
            labels=labels,
            trained_on=trained_on,
            credit=credit,
            progress=progress,
        )
    if json:
        print_json({"checkpoint": str(checkpoint)})
    else:
        print_line(
            f"Wrote {checkpoint}. Pass it to --{'observer' if role == 'observer' else 'model'}."
        )
