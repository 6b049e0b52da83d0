"""Reduction of a problem for derived kernels to one for their base kernels (Theorem 5.7, Proposition 5.8)."""

from dataclasses import replace
from typing import Any

import numpy as np

from ...kernels.base import Kernel, Sum, Term, build_key
from ...kernels.domains import Box, Points
from ...kernels.polynomials import Constant
from ...kernels.transformed import Transformed
from ...records import Array
from .formulas import trace_affine_map
from .problem import RefinementProblem
from .ranks import Range, has_full_rank
from .regions import Region

TRACE_SAMPLE_COUNT = 8
"""The number of points at which the traced formula of a map is verified."""


def reduce_to_base_kernels(problem: RefinementProblem) -> tuple[RefinementProblem, str] | None:
    """Return an equivalent problem for the base kernels and its description, if all terms are derived in one way."""
    liftings = []
    for term in (*problem.K.summands, *problem.G.summands):
        lifting = term.atom.get_lifting()
        if lifting is None:
            return None
        liftings.append(lifting)
    kinds = {lifting.kind for lifting in liftings}
    if kinds == {"jet"} and problem.region.points is None:
        return _build_base_problem(problem, problem.region), "for the kernels without gradients"
    maps = find_common_maps(problem)
    if maps is None:
        return None
    image = _compute_image_region(problem.region, liftings[0].maps, maps)
    if image is None:
        return None
    return _build_base_problem(problem, image), "for the scalar kernels on the images of the maps"


def find_common_maps(problem: RefinementProblem) -> list[Any] | None:
    """Return the maps, with each affine one as (matrix, offset), if all terms are compositions with the same maps."""
    sample = problem.region.draw_points(TRACE_SAMPLE_COUNT)
    maps_by_term = []
    for term in (*problem.K.summands, *problem.G.summands):
        lifting = term.atom.get_lifting()
        if lifting is None or lifting.kind != "composition":
            return None
        maps_by_term.append([_normalize_map(input_map, sample) for input_map in lifting.maps])
    return maps_by_term[0] if len({build_key(maps) for maps in maps_by_term}) == 1 else None


def extract_base_kernel(kernel: Kernel) -> Kernel:
    """Return the sum of the base atoms of a derived `kernel`, with their matrices."""
    return Sum(tuple(Term(lifting.base, matrix) for atom, matrix in kernel.summands if (lifting := atom.get_lifting())))


def _build_base_problem(problem: RefinementProblem, region: Region) -> RefinementProblem:
    return RefinementProblem(extract_base_kernel(problem.K), extract_base_kernel(problem.G), region)


def _normalize_map(input_map: Any, X: Array) -> Any:
    """Return an affine map as a full matrix and offset, and any other map unchanged."""
    if callable(input_map):
        return trace_affine_map(input_map, X) or input_map
    matrix, offset = input_map
    if not matrix.ndim:
        matrix = matrix * np.eye(X.shape[1])
    return matrix, np.broadcast_to(offset, len(matrix))


def _is_surjective(matrix: Array) -> bool:
    return has_full_rank([Range(matrix[None], abs(matrix))], len(matrix))


def _compute_image_region(region: Region, maps: tuple[Any, ...], normalized_maps: list[Any]) -> Region | None:
    """Return the union of the images of `region`, if it is known to be finite or to have a nonempty interior."""
    apply_maps = Transformed(Constant(), maps).compute_images
    if region.points is not None:
        return Region.from_domain(Points(apply_maps(region.points)))
    affine_maps = [input_map for input_map in normalized_maps if not callable(input_map)]
    matrices = [matrix for matrix, _ in affine_maps]
    are_all_affine = len(affine_maps) == len(maps)
    if are_all_affine and not any(matrix.any() for matrix in matrices):
        return Region.from_domain(Points(np.array([offset for _, offset in affine_maps])))
    if not any(map(_is_surjective, matrices)):
        return None

    def sample_image(count: int, scale: float) -> Array:
        return apply_maps(region.draw_points(count // len(maps) + 2, scale))

    image = Region(len(matrices[0]), "unknown", sample_image)
    if region.extent == "reals":
        return replace(image, extent="reals")
    if not are_all_affine:
        return image
    interval = None
    if region.interval is not None and image.dimension == 1:
        endpoint_images = apply_maps(np.array(region.interval)[:, None])
        interval = _merge_intervals(endpoint_images.reshape(2, -1))
    box = None if interval is None else Box(*interval)
    return replace(image, extent=region.extent, interval=interval, box=box)


def _merge_intervals(endpoints: Array) -> tuple[float, float] | None:
    """Return the union of the intervals with these (2, P) `endpoints`, or None if it is not connected."""
    lows = np.sort(endpoints.min(axis=0))
    highs = np.sort(endpoints.max(axis=0))
    if not (lows[1:] <= highs[:-1]).all():
        return None
    return float(lows[0]), float(highs[-1])
