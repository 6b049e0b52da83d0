"""The record of a model selection: the candidates, their scores and the selected hyperparameters."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..data.problem import Problem
from ..kernels.base import Atom, Kernel, LengthScale, Product
from ..kernels.input_maps import Anisotropic, Warped
from ..kernels.polynomials import Trend
from ..kernels.radial import Matern, Radial
from ..kernels.waves import Cosine
from ..records import Array
from .evidence import Candidate

RELATIVE_STEP = 1e-4
"""The step, relative to the range of an input, over which the length scale of a mapped input is measured."""

MAX_PRINTED_COUNT = 30
"""The number of inputs or outputs that a printed line lists."""


class Trial(NamedTuple):
    """A candidate for the `outputs` with these indices, its penalized evidence `score`, and whether it was accepted.

    `held_out_ratio` is its held-out root mean squared error divided by that of its predecessor, if that was checked.
    """

    outputs: tuple[int, ...]
    description: str
    score: float
    is_accepted: bool
    held_out_ratio: float | None = None


class SelectedTerm(NamedTuple):
    """A term of the kernel of `outputs`, with its length scale by input name, and its `period` if it has one."""

    outputs: tuple[Any, ...]
    description: str
    length_scales: dict[Any, float]
    period: float | None


@dataclass(frozen=True)
class ModelSelection:
    """The `trials` in the order of the search, the selected `terms`, and the `noise` by output name.

    Lengths and noise levels are in the units of the data. Unnamed columns are identified by their index.
    """

    trials: tuple[Trial, ...]
    terms: tuple[SelectedTerm, ...]
    noise: dict[Any, float]

    def __str__(self) -> str:
        names = list(self.noise)
        lines = ["Candidates (* accepted):"]
        for trial in self.trials:
            outputs = _format_outputs([names[output] for output in trial.outputs], len(names))
            ratio = "" if trial.held_out_ratio is None else f" (held-out RMSE x {trial.held_out_ratio:.2f})"
            lines.append(
                f"{'*' if trial.is_accepted else ' '} {trial.score:12.1f}  {outputs}{trial.description}{ratio}"
            )
        lines.append("Selected terms:")
        for term in self.terms:
            period = "" if term.period is None else f"; period {term.period:.6g}"
            lengths = f"; length scales {_format_values(term.length_scales)}" if term.length_scales else ""
            lines.append(f"  {_format_outputs(list(term.outputs), len(names))}{term.description}{period}{lengths}")
        lines.append(f"Noise: {_format_values(self.noise)}")
        return "\n".join(lines)


def _format_outputs(names: list[Any], output_count: int) -> str:
    """Return a prefix that lists the `names` of some outputs, or nothing for all outputs."""
    if len(names) == output_count:
        return ""
    return f"{names}: " if len(names) <= MAX_PRINTED_COUNT else f"{len(names)} outputs: "


def _format_values(values: dict[Any, float]) -> str:
    entries = [f"{name}={value:.3g}" for name, value in list(values.items())[:MAX_PRINTED_COUNT]]
    return ", ".join(entries) + (", ..." if len(values) > MAX_PRINTED_COUNT else "")


def describe_atom(atom: Atom) -> str:
    """Return the name of the form of `atom`."""
    match atom:
        case Matern():
            return "Gaussian" if atom.nu == math.inf else f"Matern {atom.nu:g}"
        case Anisotropic():
            return f"rotated {describe_atom(atom.base)}"
        case Warped():
            return f"warped {describe_atom(atom.base)}"
        case Product(factors=(Matern(), Cosine())):
            return "periodic"
        case Trend():
            return "trend"
    return type(atom).__name__


def describe_candidate(candidate: Candidate) -> str:
    """Return the form of the kernel and of the noise of `candidate`."""
    atoms = [atom for atom, _ in candidate.terms]
    parts = [" + ".join(map(describe_atom, atoms))]
    if isinstance(atoms[0], Matern) and np.ndim(atoms[0].length_scale):
        parts.append("length scale per input")
    if candidate.rank:
        parts.append(f"outputs coupled at rank {candidate.rank}")
    elif candidate.has_principal_components:
        parts.append("outputs coupled by principal components")
    elif candidate.rank is None and not candidate.kernel.is_scalar:
        parts.append("coupled outputs")
    if candidate.is_robust:
        parts.append("heavy-tailed noise")
    return ", ".join(parts)


def describe_terms(kernel: Kernel, outputs: tuple[Any, ...], inputs: Array, problem: Problem) -> list[SelectedTerm]:
    """Describe each term of a `kernel` that acts on the columns `inputs` of `problem`, in their units."""
    names = [problem.columns[index] for index in inputs] if problem.columns else inputs.tolist()
    terms = []
    for atom, _ in kernel.terms:
        scales = [scale for scale in atom.get_length_scales().values() if isinstance(scale.atom, Radial)]
        lengths = _measure_length_scales(scales[0], problem.X[:, inputs]).tolist() if scales else []
        period = None
        if isinstance(atom, Product) and isinstance(cosine := atom.factors[-1], Cosine) and np.any(cosine.frequency):
            period = 2 * math.pi / float(np.linalg.norm(cosine.frequency))
        terms.append(SelectedTerm(outputs, describe_atom(atom), dict(zip(names, lengths)), period))
    return terms


def _measure_length_scales(scale: LengthScale, X: Array) -> Array:
    """Return the distance along each input, at the median of `X`, that amounts to one length scale."""
    if not scale.transforms:
        return np.broadcast_to(scale.value, X.shape[1])
    center = np.median(X, axis=0)
    steps = RELATIVE_STEP * np.ptp(X, axis=0)
    points = scale.transform_points(np.vstack([center, center + np.diag(steps)])) / scale.value
    distances = np.linalg.norm(points[1:] - points[0], axis=1)
    return np.divide(steps, distances, out=np.full(len(steps), np.inf), where=distances > 0)
