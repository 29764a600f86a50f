"""Conjugate gradients and BiCGSTAB, with the stopping rules and return codes of SciPy's.

Each private function with a `v` is the formula of one pass over the vectors, and returns the terms to sum.
`v.d` is the diagonal preconditioner, or 1.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from autosparse.linalg.system import System, solve_in_scipy

Callback = Callable[[np.ndarray], object]


def cg(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    maxiter: int | None = None,
    M: Any = None,
    callback: Callback | None = None,
) -> tuple[np.ndarray, int]:
    """Solve `A @ x = b` for a symmetric positive definite `A`, as `scipy.sparse.linalg.cg` does.

    Return `x` with 0 if `norm(b - A @ x) < max(rtol * norm(b), atol)`, or else with `maxiter`.
    """
    if (system := System.of(A, b, x0, rtol, atol, maxiter, M, products=1)) is None:
        return solve_in_scipy("cg", A, b, x0, rtol, atol, maxiter, M, callback)
    v = system.vectors(("p", "q"), preconditioned={"z": "r"}, stores_scaled=False)
    r_r, r_z = v.run(_cg_sums)
    alpha, old_r_z = 0.0, math.inf  # x lacks alpha * p until the next pass that reads p
    for _ in range(system.maxiter):
        if system.has_converged(r_r):
            v.run(_advance, alpha)
            return system.x, 0
        if system.precondition("z", "r"):
            [r_z] = v.run(_cg_r_z)
        v.run(_cg_direction, alpha, r_z / old_r_z)
        [p_q] = v.multiply("q", "p", _cg_p_q)
        alpha, old_r_z = r_z / p_q, r_z
        r_r, r_z = v.run(_cg_residual, alpha)
        if callback:
            v.run(_advance, alpha)
            alpha = 0.0
            callback(system.x)
    v.run(_advance, alpha)
    return system.x, system.maxiter


def _cg_sums(v: Any) -> Any:
    return v.r * v.r, v.r * (v.d * v.r)


def _cg_r_z(v: Any) -> Any:
    return [v.r * v.z]


def _cg_direction(v: Any, alpha: Any, beta: Any) -> None:
    _advance(v, alpha)
    v.p = v.d * v.z + beta * v.p


def _cg_p_q(v: Any) -> Any:
    return [v.p * v.q]


def _cg_residual(v: Any, alpha: Any) -> Any:
    v.r -= alpha * v.q
    return _cg_sums(v)


def _advance(v: Any, alpha: Any) -> None:
    v.x += alpha * v.p


def bicgstab(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    maxiter: int | None = None,
    M: Any = None,
    callback: Callback | None = None,
) -> tuple[np.ndarray, int]:
    """Solve `A @ x = b` for any square `A`, as `scipy.sparse.linalg.bicgstab` does.

    Return `x` with 0 if `norm(b - A @ x) < max(rtol * norm(b), atol)`, with -10 or -11 after a breakdown,
    or else with `maxiter`.
    """
    if (system := System.of(A, b, x0, rtol, atol, maxiter, M, products=2)) is None:
        return solve_in_scipy("bicgstab", A, b, x0, rtol, atol, maxiter, M, callback)
    v = system.vectors(("p", "q", "t", "r0"), preconditioned={"y": "p", "z": "r"}, stores_scaled=True)
    tiny = np.finfo(system.x.dtype).eps ** 2
    r_r = rho = v.run(_bicgstab_start)[0]
    alpha, omega, old_rho = 0.0, 1.0, math.inf
    for _ in range(system.maxiter):
        if system.has_converged(r_r):
            return system.x, 0
        if abs(rho) < tiny:
            return system.x, -10
        if abs(omega) < tiny:
            return system.x, -11
        v.run(_bicgstab_direction, rho / old_rho * (alpha / omega), omega)
        system.precondition("y", "p")
        [r0_q] = v.multiply("q", "y", _bicgstab_r0_q)
        if r0_q == 0:
            return system.x, -11
        alpha, old_rho = rho / r0_q, rho
        if math.sqrt(v.run(_bicgstab_half_step, alpha)[0]) < system.tolerance:
            v.run(_bicgstab_finish, alpha)
            return system.x, 0
        system.precondition("z", "r")
        t_r, t_t = v.multiply("t", "z", _bicgstab_t_sums)
        omega = t_r / t_t
        r_r, rho = v.run(_bicgstab_step, alpha, omega)
        if callback:
            callback(system.x)
    return system.x, system.maxiter


def _bicgstab_start(v: Any) -> Any:
    v.r0 = v.r
    return [v.r * v.r]


def _bicgstab_direction(v: Any, beta: Any, omega: Any) -> None:
    v.p = (v.p - omega * v.q) * beta + v.r
    v.y = v.d * v.p


def _bicgstab_r0_q(v: Any) -> Any:
    return [v.r0 * v.q]


def _bicgstab_half_step(v: Any, alpha: Any) -> Any:
    v.r -= alpha * v.q
    v.z = v.d * v.r
    return [v.r * v.r]


def _bicgstab_finish(v: Any, alpha: Any) -> None:
    v.x += alpha * v.y


def _bicgstab_t_sums(v: Any) -> Any:
    return v.t * v.r, v.t * v.t


def _bicgstab_step(v: Any, alpha: Any, omega: Any) -> Any:
    v.x = v.x + alpha * v.y + omega * v.z
    v.r -= omega * v.t
    return v.r * v.r, v.r0 * v.r
