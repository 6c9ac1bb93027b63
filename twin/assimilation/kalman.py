"""Ensemble Kalman filter operations on (member_count, parameter_count) arrays of z-scores."""

from collections.abc import Callable

import numpy as np

# The model is nonlinear, so the update is split into steps, with a simulation before each.
UPDATE_ITERATIONS = 2
# A larger standardized residual suggests a segmentation error, and is down-weighted.
OUTLIER_THRESHOLD_SD = 3.0
# Z-scores are clipped to this bound, so that repeated outliers cannot make a member diverge.
MAX_PRIOR_DEVIATION_SD = 5.0


def sample_orthogonal_noise(
    rng: np.random.Generator, member_count: int, parameter_count: int, against: np.ndarray
) -> np.ndarray:
    """Return (member_count, parameter_count) normal noise with exact sample moments.

    Each column has mean 0 and variance 1, and is uncorrelated with the others and with the columns
    of `against`, of shape (member_count, k). Spurious correlations would let an observation update
    parameters that it does not constrain.
    """
    columns = np.column_stack(
        [np.ones(member_count), against, rng.standard_normal((member_count, parameter_count))]
    )
    basis, upper_triangle = np.linalg.qr(columns)
    return (basis * np.copysign(1, upper_triangle.diagonal()))[:, -parameter_count:] * np.sqrt(
        member_count
    )


def inflate_ensemble(
    z_scores: np.ndarray, retention: float, rng: np.random.Generator
) -> np.ndarray:
    """Relax `z_scores` towards the prior, keeping the fraction `retention`, in [0, 1], of each.

    Unlike multiplicative inflation, repeated application converges to the prior variance.
    """
    member_count, parameter_count = z_scores.shape
    return retention * z_scores + np.sqrt(1 - retention**2) * sample_orthogonal_noise(
        rng, member_count, parameter_count, against=z_scores
    )


def update_ensemble(
    z_scores: np.ndarray,
    predict: Callable[[np.ndarray], np.ndarray],
    observed: np.ndarray,
    error_sd: np.ndarray,
) -> np.ndarray:
    """Return the ensemble conditioned on an observation.

    Args:
        z_scores: The members, with shape (member_count, parameter_count).
        predict: Maps members to predictions of shape (member_count, observation_count).
        observed: The observation, with shape (observation_count,).
        error_sd: The standard deviations of its independent errors, with the same shape.
    """
    predicted = predict(z_scores)
    residual_sd = np.abs(observed - predicted.mean(axis=0)) / np.hypot(
        error_sd, predicted.std(axis=0)
    )
    error_sd = (
        error_sd
        * np.maximum(residual_sd / OUTLIER_THRESHOLD_SD, 1) ** 2
        * np.sqrt(UPDATE_ITERATIONS)
    )
    for iteration in range(UPDATE_ITERATIONS):
        predicted = predict(z_scores) if iteration else predicted
        z_scores = _apply_etkf_step(z_scores, predicted / error_sd, observed / error_sd).clip(
            -MAX_PRIOR_DEVIATION_SD, MAX_PRIOR_DEVIATION_SD
        )
    return z_scores


def _apply_etkf_step(
    z_scores: np.ndarray, predicted: np.ndarray, observed: np.ndarray
) -> np.ndarray:
    """Apply one deterministic ensemble transform Kalman filter step, for unit-variance errors.

    With N members, A their anomalies, and Y the prediction anomalies divided by sqrt(N):

        mean += A' (I + Y Y')^-1 Y (observed - mean prediction) / sqrt(N)
        A = (I + Y Y')^-1/2 A
    """
    sqrt_member_count = np.sqrt(len(z_scores))
    anomalies, predicted_mean = z_scores - z_scores.mean(axis=0), predicted.mean(axis=0)
    left_vectors, singular_values, right_vectors = np.linalg.svd(
        (predicted - predicted_mean) / sqrt_member_count, full_matrices=False
    )
    projected_anomalies = left_vectors.T @ anomalies
    mean_shift = (
        (singular_values / (1 + singular_values**2) * (right_vectors @ (observed - predicted_mean)))
        @ projected_anomalies
        / sqrt_member_count
    )
    return (
        z_scores
        + mean_shift
        + left_vectors * (1 / np.sqrt(1 + singular_values**2) - 1) @ projected_anomalies
    )
