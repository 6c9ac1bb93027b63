"""Output of one simulated patient as standard session directories."""

import json
from pathlib import Path

import numpy as np

from twin.core.grid import Volume
from twin.core.labels import Segmentation
from twin.core.resample import resample_volume
from twin.core.scan import SEQUENCES
from twin.simulation.acquisition import simulate_acquisition
from twin.simulation.anatomy import Anatomy
from twin.simulation.disease_course import DiseaseCourse, DiseaseStage
from twin.simulation.image_synthesis import synthesize_images
from twin.simulation.lesion import evolve_labels
from twin.stores.export.nifti import write_nifti


def create_initial_stage(anatomy: Anatomy, rng: np.random.Generator) -> DiseaseStage:
    """Return the day-0 stage: the volumes of a real case, or random volumes for the template."""
    if not anatomy.real_images:
        return DiseaseStage(0, rng.uniform(5, 45), rng.uniform(15, 80))
    volumes_ml = Segmentation.measure(anatomy.labels, anatomy.grid).volumes_ml
    core_ml, whole_ml = volumes_ml["core"], volumes_ml["whole"]
    assert core_ml is not None and whole_ml is not None
    return DiseaseStage(0, core_ml, whole_ml - core_ml)


def write_simulated_sessions(
    output_directory: Path,
    anatomy: Anatomy,
    course: DiseaseCourse,
    rng: np.random.Generator,
    *,
    masks: bool = True,
    overridden_checks: tuple[str, ...] = (),
) -> list[Path]:
    """Write one session for each stage of `course`, and return the session directories.

    For a real case, the first session contains its original images. If `masks` is False, no mask is
    written. Every session inherits `overridden_checks`, the overrides of the source case.
    """
    labels = anatomy.labels
    sessions: list[Path] = []
    for stage in course.stages:
        if not sessions and anatomy.real_images:
            volumes, mask = dict(anatomy.real_images), labels
        else:
            if stage.event == "resection":
                anatomy = anatomy.expand_ventricles(labels != 0, rng)
            labels = evolve_labels(labels, stage, anatomy, rng)
            images, mask = simulate_acquisition(
                synthesize_images(labels, anatomy, rng), labels, anatomy, rng
            )
            volumes = dict(zip(SEQUENCES, np.moveaxis(images, -1, 0), strict=True))
        session_directory = output_directory / f"day-{stage.day:04d}"
        session_directory.mkdir(parents=True)
        for name, data in (volumes | ({"mask": mask} if masks else {})).items():
            resampled = resample_volume(
                Volume(data, anatomy.grid), anatomy.output_grid, labels=name == "mask"
            )
            write_nifti(
                session_directory / f"{name}.nii.gz", Volume(resampled, anatomy.output_grid)
            )
        metadata: dict[str, object] = {"day": stage.day}
        metadata |= {"labels": "brats2024"} if masks else {}
        metadata |= {"override_checks": overridden_checks} if overridden_checks else {}
        (session_directory / "session.json").write_text(json.dumps(metadata) + "\n")
        sessions.append(session_directory)
    return sessions
