"""Forecasts of one twin at several horizons."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from twin.core.errors import InputError
from twin.engine.forecast import IssuedForecast, validate_horizon
from twin.engine.twin import Twin

MAX_HORIZON_COUNT = 12


def forecast_trajectory(
    twin: Twin, days: Iterable[int], *, out: str | Path | None = None, **options: Any
) -> list[IssuedForecast]:
    """Return one forecast per distinct horizon, in ascending order.

    Args:
        twin: The twin to forecast.
        days: 1 to 12 horizons, in days after the latest visit.
        out: A directory for `trajectory.png`, `trajectory.json`, and one subdirectory per
            forecast, such as `90-days`.
        **options: Keyword arguments of `Twin.forecast`.

    Raises:
        InputError: If a horizon or their count is invalid, or as in `Twin.forecast`.
    """
    horizons = sorted(set(map(validate_horizon, days)))
    if not 1 <= len(horizons) <= MAX_HORIZON_COUNT:
        raise InputError(
            f"A trajectory must have 1 to {MAX_HORIZON_COUNT} horizons; got {len(horizons)}. "
            "Check --days."
        )
    if out is None:
        return [twin.forecast(horizon, **options) for horizon in horizons]

    from twin.report.plots.forecast import plot_trajectory
    from twin.stores.output_directory import stage_output_directory

    forecasts = [
        twin.forecast(horizon, out=Path(out) / f"{horizon}-days", **options) for horizon in horizons
    ]
    with stage_output_directory(Path(out)) as staging_directory:
        plot_trajectory(forecasts).savefig(staging_directory / "trajectory.png")
        (staging_directory / "trajectory.json").write_text(
            json.dumps(serialize_trajectory(forecasts), indent=2), "utf-8"
        )
    return forecasts


def serialize_trajectory(forecasts: list[IssuedForecast]) -> dict[str, Any]:
    """Return the content of `trajectory.json`: the horizons and the forecast records."""
    records = [forecast.record.model_dump(mode="json") for forecast in forecasts]
    return {"days": [forecast.days for forecast in forecasts], "forecasts": records}
