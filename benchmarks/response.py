"""Agreement of the response criteria with the LUMIERE experts' ratings, from volumes alone.

    python benchmarks/response.py lumiere/volumes.csv [development | held-out]

A `Post-Op` rating marks an operation; no other rating reaches the rules. Every scan with one
rating of CR, PR, SD or PD is scored. A scan that the rules do not assess counts as an error.
Make every choice in the rules on the development half alone.
"""

import random
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from twin.core import Treatment
from twin.core.tables import TableRow, read_table
from twin.response import Criteria, Response, ResponseCategory, Timepoint, follow_up

RATINGS = ("CR", "PR", "SD", "PD")
RATING_BY_CATEGORY = {
    ResponseCategory.COMPLETE: "CR",
    ResponseCategory.PARTIAL: "PR",
    ResponseCategory.MINOR: "SD",
    ResponseCategory.STABLE: "SD",
    ResponseCategory.PSEUDOPROGRESSION: "SD",
    ResponseCategory.PROGRESSION: "PD",
}
COLUMNS = dict.fromkeys(("patient", "visit", "day", "enhancing_ml", "whole_ml", "rating"), ())
SPLIT_SEED = 0


def split_patients(patient_ids: set[str]) -> dict[str, set[str]]:
    """Return the development half and the held-out half of `patient_ids`."""
    shuffled = sorted(patient_ids)
    random.Random(SPLIT_SEED).shuffle(shuffled)
    half_count = len(shuffled) // 2
    return {"development": set(shuffled[:half_count]), "held-out": set(shuffled[half_count:])}


def assess_rated_scans(rows: Sequence[TableRow], criteria: Criteria) -> list[tuple[str, Response]]:
    """Return the experts' rating and the rules' response for each rated scan of one patient."""
    visits = [
        Timepoint(
            row["visit"],
            int(row["day"]),
            {region: float(row[f"{region}_ml"]) for region in ("enhancing", "whole")},
        )
        for row in rows
    ]
    days = [visit.day for visit in visits]
    surgeries = [
        Treatment(
            "surgery", day, same_day_scan="between" if days.index(day) < i else "postoperative"
        )
        for i, (row, day) in enumerate(zip(rows, days, strict=True))
        if row["rating"] == "Post-Op" and day is not None
    ]
    pairs = zip(rows, follow_up(visits, surgeries, criteria=criteria).responses, strict=True)
    return [(row["rating"], response) for row, response in pairs if row["rating"] in RATINGS]


def print_agreement(title: str, expert_ratings: list[str], predictions: list[str]) -> None:
    confusion, totals = (
        Counter(zip(expert_ratings, predictions, strict=True)),
        Counter(expert_ratings),
    )
    correct_count = sum(confusion[rating, rating] for rating in totals)
    balanced = sum(confusion[rating, rating] / n for rating, n in totals.items()) / len(totals)
    accuracy = correct_count / len(expert_ratings)
    print(f"\n{title}: accuracy {accuracy:.1%}, balanced accuracy {balanced:.1%}")
    columns = (*RATINGS, "none")
    print("experts \\ rules", *(f"{prediction:>5}" for prediction in columns))
    for rating in RATINGS:
        print(f"{rating:15}", *(f"{confusion[rating, prediction]:5}" for prediction in columns))


def main(path: Path, half_names: Sequence[str]) -> None:
    rows_by_patient: dict[str, list[TableRow]] = {}
    for row in sorted(read_table(path, COLUMNS), key=lambda row: int(row["day"])):
        rows_by_patient.setdefault(row["patient"], []).append(row)
    halves = split_patients(set(rows_by_patient))
    for half_name in half_names or halves:
        for criteria in get_args(Criteria):
            patients = [assess_rated_scans(rows_by_patient[p], criteria) for p in halves[half_name]]
            scans = [scan for patient_scans in patients for scan in patient_scans]
            expert_ratings = [rating for rating, _ in scans]
            for field in ("at_scan", "category"):
                print_agreement(
                    f"{half_name}, {criteria}, {field}",
                    expert_ratings,
                    [RATING_BY_CATEGORY.get(getattr(r, field), "none") for _, r in scans],
                )
        print_agreement(f'{half_name}, always "progression"', expert_ratings, ["PD"] * len(scans))
        print(f"\n{half_name}: {len(scans)} rated scans of {sum(map(bool, patients))} patients")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
