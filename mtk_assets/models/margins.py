"""Tell a near-tie between two codes from a wrong id."""

import numpy as np


def margins(
    latents: np.ndarray, ids: np.ndarray, others: np.ndarray, codebook: np.ndarray, whole: np.ndarray | None = None
) -> np.ndarray:
    """How far each latent is from the boundary between two codes, as a share of its length. 0 where they are equal.

    Where the latents are residuals, the length is that of the `whole` that they are left of.
    Under 1e-4 is rounding. More is a bug or a lossy precision.
    """
    known = (others >= 0) & (others < len(codebook))
    result = np.where(known, 0.0, np.inf)
    at = np.flatnonzero(known & (ids != others))
    h, ours, theirs = (rows.astype(np.float64) for rows in (latents[at], codebook[ids[at]], codebook[others[at]]))
    gap = np.abs(((h - theirs) ** 2).sum(1) - ((h - ours) ** 2).sum(1))
    scale = 2 * np.linalg.norm(ours - theirs, axis=1) * np.linalg.norm(h if whole is None else whole[at], axis=1)
    result[at] = gap / np.maximum(scale, np.finfo(np.float64).tiny)
    return result
