"""The parameters of one supernova, declared once in `declare_parameters`.

The packed vector, the priors, the Pyro sites, the table's columns and the simulator's draws are
all derived from that declaration, through `ParameterLayout`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import accumulate
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from bayesn_core.constants import MIN_RV
from bayesn_core.model.dust import compute_rv_powers
from bayesn_core.model.trained_model import Model
from bayesn_core.tensor_ops import TensorBatch, cache_tensors

DS_PRIOR_SIGMA = 10.0  # mag: so wide that the redshift does not constrain the distance
T0_PRIOR_DAYS = 9.0  # rest-frame days on either side of the reference time
# Beyond 4.5 σ, erfinv loses single precision, so R_V is continued linearly in its score.
MAX_RV_ARGUMENT = 4.5 * math.sqrt(0.5)
# A triangular factor makes the last coordinates independent of the others' normal scores. So it
# truncates A_V and nothing else, and R_V and A_V can be sampled before the rest.
PACKED_ROLES = ("linear", "nonlinear", "truncated")
LABELS = {
    "mu": r"$\mu$ (mag)",
    "Ds": r"$D_s$ (mag)",
    "theta": r"$\theta$",
    "AV": r"$A_V$ (mag)",
    "RV": r"$R_V$",
    "nu": r"$\nu$",
    "t0": r"$t_0$ (MJD)",
}


@dataclass(frozen=True)
class Parameters(TensorBatch):
    """Physical values. All share one shape, to which `nu` adds a last dimension.

    `Ds` = μ + δM is the distance modulus plus the grey scatter. `RV` is None for the model's own.
    """

    Ds: Tensor
    theta: Tensor
    AV: Tensor
    nu: Tensor
    RV: Tensor | None = None

    def compute_features(self, Ds_centre: Tensor | float = 0.0) -> Tensor:
        """(ν, θ, Ds − Ds_centre, A_V) along a last dimension: log SED is linear in these.

        With an R_V of its own, A_V is replaced by the six products A_V R_Vᵖ.
        """
        dust = self.AV[..., None] * (1 if self.RV is None else compute_rv_powers(self.RV))
        return torch.cat([self.nu, torch.stack([self.theta, self.Ds - Ds_centre], -1), dust], -1)


@dataclass(frozen=True)
class ParameterSpec:
    """One parameter, and the coordinate in which it is fitted.

    Attributes:
        name: its name in results, and in `Parameters`.
        role: "linear" in log flux; "truncated" at zero; "nonlinear"; or "gridded", which is not
            in the packed vector.
        prior: the family of the coordinate's prior: normal about 0, exponential, or uniform
            about 0.
        scale: that prior's standard deviation, mean or half-width.
        size: its length if it is a vector, else None.
        transform: from the coordinate to the physical value, if they differ.
        fixed_value: the physical value at which the user holds it, or None if it is fitted.
    """

    name: str
    role: Literal["linear", "truncated", "nonlinear", "gridded"]
    prior: Literal["normal", "exponential", "uniform"]
    scale: float
    size: int | None = None
    transform: Callable[[Tensor], Tensor] | None = None
    fixed_value: float | None = None

    @property
    def label(self) -> str:
        return LABELS.get(self.name, self.name)

    def compute_value(self, coordinate: Tensor) -> Tensor:
        """The physical value at `coordinate`."""
        if self.fixed_value is not None:
            return torch.full_like(coordinate, self.fixed_value)
        return coordinate if self.transform is None else self.transform(coordinate)

    def sample_prior(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """`count` physical values from the prior."""
        shape = (count,) if self.size is None else (count, self.size)
        samplers: dict[str, Callable[..., Any]] = {
            "normal": rng.standard_normal,
            "exponential": rng.standard_exponential,
            "uniform": partial(rng.uniform, -1, 1),
        }
        return self.compute_value(
            torch.from_numpy(self.scale * samplers[self.prior](shape))
        ).numpy()


@lru_cache(64)
def declare_parameters(
    model: Model, theta: float | None = None, AV: float | None = None, fix_t0: bool = False
) -> ParameterLayout:
    """BayeSN's parameters under `model`, with `theta` and `AV` held at any values given.

    The coordinate of Ds is relative to μ(z), and that of t0 is in rest-frame days after a reference
    time, at which `fix_t0` holds it. R_V is declared only if the model fits it.
    """
    RV = ParameterSpec("RV", "nonlinear", "normal", 1.0, transform=partial(compute_rv, model))
    specs = (
        ParameterSpec("nu", "linear", "normal", 1.0, size=model.n_nu),
        ParameterSpec("theta", "linear", "normal", 1.0, fixed_value=theta),
        ParameterSpec("Ds", "linear", "normal", DS_PRIOR_SIGMA),
        ParameterSpec("AV", "truncated", "exponential", model.tau, fixed_value=AV),
        ParameterSpec("t0", "gridded", "uniform", T0_PRIOR_DAYS, fixed_value=0 if fix_t0 else None),
    )
    return ParameterLayout((RV, *specs) if model.sigma_RV > 0 else specs)


@dataclass(frozen=True, eq=False)
class ParameterLayout:
    """The packed vector u of every coordinate that is not gridded, ordered by `PACKED_ROLES`.

    A fixed parameter keeps its index and follows its prior, but the flux does not depend on it.
    """

    specs: tuple[ParameterSpec, ...]

    @cached_property
    def packed_specs(self) -> tuple[ParameterSpec, ...]:
        return tuple(spec for role in PACKED_ROLES for spec in self.specs if spec.role == role)

    @cached_property
    def fixed_specs(self) -> tuple[ParameterSpec, ...]:
        return tuple(spec for spec in self.packed_specs if spec.fixed_value is not None)

    @cached_property
    def size(self) -> int:
        return sum(spec.size or 1 for spec in self.packed_specs)

    @cached_property
    def indices(self) -> dict[str, int | slice]:
        """By name, the index of a scalar in u, or the slice of a vector."""
        starts = accumulate((spec.size or 1 for spec in self.packed_specs), initial=0)
        return {
            spec.name: start if spec.size is None else slice(start, start + spec.size)
            for spec, start in zip(self.packed_specs, starts, strict=False)
        }

    @cached_property
    def scalar_layout(self) -> ParameterLayout:
        """The layout without ν, which is most of u and has no column in a result."""
        return ParameterLayout(tuple(spec for spec in self.specs if spec.size is None))

    def locate_coordinates(self, subset: ParameterLayout) -> tuple[int, ...]:
        """The index in u of each coordinate of a layout that has some of these `specs`."""
        positions = np.arange(self.size)
        return tuple(np.hstack([positions[self.indices[name]] for name in subset.indices]).tolist())

    def get_spec(self, name: str) -> ParameterSpec:
        return next(spec for spec in self.specs if spec.name == name)

    def pack_coordinates(self, coordinates: Mapping[str, Tensor]) -> Tensor:
        """u (..., D) from coordinates by name, of one shape. Absent scalars are zero."""
        zero = torch.zeros_like(coordinates["Ds"])
        columns = [
            coordinates[spec.name] if spec.size else coordinates.get(spec.name, zero)[..., None]
            for spec in self.packed_specs
        ]
        return torch.cat(columns, -1)

    def unpack_parameters(self, u: Tensor) -> Parameters:
        """The physical values at u (..., D), with Ds still relative to μ(z)."""
        return Parameters(
            **{s.name: s.compute_value(u[..., self.indices[s.name]]) for s in self.packed_specs}
        )

    def get_prior_terms(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Precision P and rate R (D,), for which log p(u) = −Σ (P u² / 2 + R u) + a constant."""
        return _tabulate_prior_terms(self, like.dtype, like.device)

    def compute_log_prior(self, u: Tensor) -> Tensor:
        """log p(u) (..., S) up to a constant, for u (..., D, S) within the priors' supports."""
        precision, rate = self.get_prior_terms(u)
        return (precision @ u.square()).mul_(-0.5).addcmul_(rate[-1], u[..., -1, :], value=-1)


@cache_tensors
def _tabulate_prior_terms(
    layout: ParameterLayout, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    terms = [
        (spec.scale**-2, 0.0) if spec.prior == "normal" else (0.0, 1 / spec.scale)
        for spec in layout.packed_specs
        for _ in range(spec.size or 1)
    ]
    precision, rate = torch.tensor(terms, dtype=dtype, device=device).T.contiguous()
    return precision, rate


def compute_rv(model: Model, score: Tensor) -> Tensor:
    """R_V at the quantile of its normal prior, truncated at 1.2, that `score` has in N(0, 1)."""
    return _invert_rv_prior(model, score)[0]


def transform_rv(model: Model, score: Tensor) -> tuple[Tensor, Tensor]:
    """`compute_rv`, and its derivative in `score`."""
    RV, argument, quantile = _invert_rv_prior(model, score)
    density_ratio = torch.addcmul(quantile.square(), argument, argument, value=-1).exp()
    return RV, density_ratio * (model.sigma_RV * _compute_rv_mass(model))


def _invert_rv_prior(model: Model, score: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """R_V, and the clamped score and R_V's own standard score, each over √2."""
    unclamped = score * math.sqrt(0.5)
    argument = unclamped.clamp(-MAX_RV_ARGUMENT, MAX_RV_ARGUMENT)
    quantile = (1 - _compute_rv_mass(model) * argument.erfc()).erfinv()
    RV = (quantile + (unclamped - argument)) * (math.sqrt(2) * model.sigma_RV) + model.RV
    return RV.clamp(min=MIN_RV), argument, quantile


def _compute_rv_mass(model: Model) -> float:
    """The mass of R_V's normal prior above `MIN_RV`."""
    return 0.5 * math.erfc((MIN_RV - model.RV) / model.sigma_RV / math.sqrt(2))
