"""An end-to-end demonstration on one simulated patient."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from twin.core.errors import InputError
from twin.core.progress import ProgressCallback, ignore_progress
from twin.core.treatment import Treatment
from twin.engine.forecast import IssuedForecast
from twin.engine.twin import Twin
from twin.simulation.disease_course import DiseaseCourse, DiseaseStage
from twin.simulation.series import write_simulated_sessions
from twin.simulation.template import build_template_anatomy
from twin.stores.output_directory import create_output_directory, stage_output_directory
from twin.stores.schema.records import Enrolment

DEMO_PATIENT_ID = "demo"
DEMO_SEED = 3
DEMO_COURSE = DiseaseCourse(
    stages=(
        DiseaseStage(day=0, core_ml=30, flair_ml=50),
        DiseaseStage(day=30, core_ml=1.5, flair_ml=18, event="resection"),
        DiseaseStage(day=120, core_ml=4, flair_ml=22),
        DiseaseStage(day=210, core_ml=13, flair_ml=42),
    ),
    treatments=(Treatment("surgery", 2), Treatment("radiotherapy", 35, 77)),
)


@dataclass(frozen=True)
class DemoResult:
    twin: Twin
    forecast: IssuedForecast
    report: Path


def run_demo(folder: Path, progress: ProgressCallback = ignore_progress) -> DemoResult:
    """Simulate sessions without masks in `folder`, ingest them with PGSMT, forecast and report.

    Raises:
        InputError: `folder` contains a twin with the demo's ID that is not simulated.
    """
    create_output_directory(folder)
    twin = Twin.open(DEMO_PATIENT_ID, store=folder / "twins", progress=progress)
    # Replace the twin of an earlier demo, which may have used other weights.
    if twin.path.exists():
        if not twin.summary().simulated:
            raise InputError(
                f"{twin.path} is not the demo's twin, because it is not simulated. "
                "Choose another output directory."
            )
        twin.remove()
    progress("Simulating a patient")
    with stage_output_directory(folder / "sessions") as staging_directory:
        rng = np.random.default_rng(DEMO_SEED)
        sessions = write_simulated_sessions(
            staging_directory, build_template_anatomy(), DEMO_COURSE, rng, masks=False
        )
    twin.record_enrolment(Enrolment(simulated=True, treatments=DEMO_COURSE.treatments))
    for session in sessions[:-1]:
        twin.ingest(folder / "sessions" / session.name)
    # The last visit verifies this forecast.
    twin.forecast(days=90)
    twin.ingest(folder / "sessions" / sessions[-1].name)
    forecast = twin.forecast(days=90, out=folder / "forecast")
    twin.report(folder / "report.html")
    return DemoResult(twin, forecast, folder / "report.html")
