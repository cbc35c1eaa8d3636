"""Filters over the rows of a series, compiled by Numba as generalised ufuncs.

Each gives the weighted sum of the rows' one-step log densities and its gradients, or, if all weights are zero, the
one-step predictions instead. Numba takes a while to import, so this module is loaded on first use.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
from numba import guvectorize, njit
from numpy import ndarray as Array

MAX_DRIFT = 300.0  # in log probability, before a state that has underflowed could matter again


def _gufunc(signature: str, integers: tuple[int, ...]) -> Callable:
    """All arguments are floats, but for those at the positions `integers`. It is compiled when first called."""
    cores = [core.split(")")[0] for core in signature.split("(")[1:]]
    types = [f"{'i8' if i in integers else 'f8'}[{','.join(':' * (1 + c.count(',')))}]" for i, c in enumerate(cores)]
    compile_once = cache(guvectorize([f"void({','.join(types)})"], signature, cache=True))
    return lambda function: lambda *arguments: compile_once(function)(*arguments)


@njit(cache=True, error_model="numpy")
def _softmax(level: Array, share: Array) -> float:
    """Fill `share`, and return the logarithm of its normaliser."""
    top = -np.inf
    total = 0.0
    for k in range(len(level)):
        top = max(top, level[k])
    for k in range(len(level)):
        share[k] = np.exp(level[k] - top)
        total += share[k]
    for k in range(len(level)):
        share[k] /= total
    return top + np.log(total)


@_gufunc("(t,c),(k),(t),(t),(t),(t),(n,k)->(),(t,c),(k),(t,c)", integers=(3, 4, 5, 6))
def mixture(
    logp: Array, prior: Array, weights: Array, rows: Array, groups: Array, order: Array, classes: Array,
    total: Array, d_logp: Array, d_prior: Array, predicted: Array,
) -> None:  # fmt: skip
    """Each group of rows has one unknown state k, in which row r has the density of class ``classes[r, k]``.

    `order` brings each group's rows together.
    """
    total[0] = 0.0
    d_logp[:] = 0.0
    d_prior[:] = 0.0
    predicted[:] = 0.0
    (length, n_classes) = logp.shape
    n_states = len(prior)
    summing = weights.any()
    level = np.empty(n_states)
    share = np.empty(n_states)
    factor = np.empty(n_classes)
    first = 0
    while first < length:
        last = first + 1
        while last < length and groups[order[last]] == groups[order[first]]:
            last += 1
        drift = np.inf
        for k in range(n_states):
            level[k] = prior[k]
        for j in range(first, last):
            t = order[j]
            own = classes[rows[t]]
            if summing:
                for k in range(n_states):
                    level[k] += logp[t, own[k]]
                # The one-step terms telescope, so the evidence is needed only where the weight changes.
                change = weights[t] - (weights[order[j + 1]] if j + 1 < last else 0.0)
                if change != 0:
                    total[0] += change * _softmax(level, share)
                    for k in range(n_states):
                        share[k] *= change
                        d_prior[k] += share[k]
                    for i in range(first, j + 1):
                        earlier = classes[rows[order[i]]]
                        for k in range(n_states):
                            d_logp[order[i], earlier[k]] += share[k]
                continue
            top = -np.inf
            bottom = np.inf
            for c in range(n_classes):
                if logp[t, c] > -np.inf:
                    top = max(top, logp[t, c])
                    bottom = min(bottom, logp[t, c])
                else:
                    drift = np.inf
            drift += top - bottom
            factor[:] = 0.0
            exact = not drift <= MAX_DRIFT
            if exact:
                predicted[t] = -np.inf
                for k in range(n_states):
                    predicted[t, own[k]] = max(predicted[t, own[k]], level[k])
                for k in range(n_states):
                    factor[own[k]] += np.exp(level[k] - predicted[t, own[k]]) if level[k] > -np.inf else 0.0
                evidence = _softmax(level, share)
                for c in range(n_classes):
                    predicted[t, c] += np.log(factor[c]) - evidence
            else:
                for k in range(n_states):
                    factor[own[k]] += share[k]
                scale = 1 / factor.sum()
                for c in range(n_classes):
                    predicted[t, c], factor[c] = np.log(factor[c] * scale), np.exp(logp[t, c] - top) * scale
                for k in range(n_states):
                    share[k] *= factor[own[k]]
            for k in range(n_states):
                level[k] += logp[t, own[k]]
            if exact:
                _softmax(level, share)
                drift = 0.0
        first = last


def switchpoint(logp: Array, prior: Array, weights: Array, rows: Array, firsts: Array) -> tuple[Array, ...]:
    """`mixture` for one group and two classes, where state k has class 1 from row ``firsts[k]`` on."""
    rows = rows.ravel()
    firsts = firsts.ravel()
    if (np.diff(rows) >= 0).all():
        return _switchpoint(logp, prior, weights, np.searchsorted(rows, firsts))
    classes = (np.arange(rows.max() + 1)[:, None] >= firsts).astype(int)
    return mixture(logp, prior, weights, rows, np.zeros_like(rows), np.arange(len(rows)), classes)


@_gufunc("(t,c),(k),(t),(k)->(),(t,c),(k),(t,c)", integers=(3,))
def _switchpoint(
    logp: Array, prior: Array, weights: Array, firsts: Array,
    total: Array, d_logp: Array, d_prior: Array, predicted: Array,
) -> None:  # fmt: skip
    """In linear time: the states that have not switched share their past, and the others their future."""
    total[0] = 0.0
    d_logp[:] = 0.0
    d_prior[:] = 0.0
    predicted[:] = 0.0
    length = len(logp)
    n_states = len(prior)
    if not weights.any():
        entering = np.full(length + 1, -np.inf)
        staying = np.full(length + 1, -np.inf)
        for k in range(n_states):
            entering[firsts[k]] = np.logaddexp(entering[firsts[k]], prior[k])
        for t in range(length - 1, -1, -1):
            staying[t] = np.logaddexp(staying[t + 1], entering[t + 1])
        before = 0.0
        after = -np.inf
        for t in range(length):
            after = np.logaddexp(after, before + entering[t])
            evidence = np.logaddexp(after, before + staying[t])
            predicted[t, 0] = before + staying[t] - evidence
            predicted[t, 1] = after - evidence
            before = before - evidence + logp[t, 0]
            after = after - evidence + logp[t, 1]
        return
    level = np.empty(n_states)
    share = np.empty(n_states)
    for end in range(1, length + 1):
        change = weights[end - 1] - (weights[end] if end < length else 0.0)
        if change == 0:
            continue
        # By the row of the switch. Nothing is subtracted, since a log density may be huge or infinite.
        fit = np.zeros(end + 1)
        mass = np.zeros(end + 1)
        early = 0.0
        late = 0.0
        for t in range(end):
            early = early + logp[t, 0]
            late = late + logp[end - 1 - t, 1]
            fit[t + 1] += early
            fit[end - 1 - t] += late
        for k in range(n_states):
            level[k] = prior[k] + fit[min(firsts[k], end)]
        total[0] += change * _softmax(level, share)
        for k in range(n_states):
            d_prior[k] += change * share[k]
            mass[min(firsts[k], end)] += change * share[k]
        early = 0.0
        late = 0.0
        for t in range(end):
            early = early + mass[end - t]
            late = late + mass[t]
            d_logp[end - 1 - t, 0] += early
            d_logp[t, 1] += late


@_gufunc("(t,k),(k),(k,k),(t),(t)->(),(t,k),(k),(k,k),(t,k)", integers=(4,))
def markov(
    logp: Array, initial: Array, P: Array, weights: Array, times: Array,
    total: Array, d_logp: Array, d_initial: Array, d_P: Array, predicted: Array,
) -> None:  # fmt: skip
    """The forward recursion of a hidden Markov model, whose rows are seen at the ascending `times`."""
    total[0] = 0.0
    d_logp[:] = 0.0
    d_P[:] = 0.0
    predicted[:] = 0.0
    (length, size) = logp.shape
    summing = weights.any()
    state = initial.copy()
    spare = np.empty(size)
    now = 0
    left = np.empty((times[-1] + 1, size))
    before = np.empty((length, size))
    ratio = np.empty((length, size))
    for t in range(length):
        while now < times[t]:
            for j in range(size):
                left[now, j] = state[j]
            for j in range(size):
                state[j] = 0.0
                for i in range(size):
                    state[j] += left[now, i] * P[i, j]
            now += 1
        top = -np.inf
        density = 0.0
        for k in range(size):
            top = max(top, logp[t, k]) if state[k] > 0 else top
        for k in range(size):
            before[t, k], ratio[t, k] = state[k], np.exp(min(logp[t, k] - top, MAX_DRIFT))
            density += state[k] * ratio[t, k]
            predicted[t, k] = 0.0 if summing else np.log(state[k])
        for k in range(size):
            ratio[t, k] /= density
            state[k] *= ratio[t, k]
        if weights[t] != 0:
            total[0] += weights[t] * (top + np.log(density))
    d_initial[:] = 0.0  # on the way back, the gradient in the state's probabilities
    for t in range(length - 1 if summing else -1, -1, -1):
        common = weights[t]
        for k in range(size):
            common -= d_initial[k] * before[t, k] * ratio[t, k]
        for k in range(size):
            d_initial[k] = (d_initial[k] + common) * ratio[t, k]
            d_logp[t, k] = d_initial[k] * before[t, k]
        while now > (times[t - 1] if t else 0):
            now -= 1
            for j in range(size):
                spare[j] = d_initial[j]
            for i in range(size):
                d_initial[i] = 0.0
                for j in range(size):
                    d_P[i, j] += left[now, i] * spare[j]
                    d_initial[i] += P[i, j] * spare[j]


@_gufunc("(t),(t,m),(t),(l,m,m),(l,m),(l,m,m),(t),(t)->(),(t),(t,m),(t),(l,m,m),(l,m),(l,m,m),(t),(t)", integers=(7,))
def kalman(
    y: Array, Z: Array, H: Array, T: Array, c: Array, W: Array, weights: Array, times: Array,
    total: Array, d_y: Array, d_Z: Array, d_H: Array, d_T: Array, d_c: Array, d_W: Array, mean: Array, variance: Array,
) -> None:  # fmt: skip
    """The state starts at zero, moves by x ← Tx + c + N(0, W), and is seen at `times` as y = Zx + N(0, H).

    T, c and W have a leading axis of time, whose last entry holds from there on.
    """
    total[0] = 0.0
    d_y[:] = 0.0
    d_Z[:] = 0.0
    d_H[:] = 0.0
    d_T[:] = 0.0
    d_c[:] = 0.0
    d_W[:] = 0.0
    (length, m) = Z.shape
    summing = weights.any()
    now = 0
    a = np.zeros(m)
    P = np.zeros((m, m))
    TP = np.empty((m, m))
    a_left = np.empty((times[-1] + 1, m))
    P_left = np.empty((times[-1] + 1, m, m))
    a_seen = np.empty((length, m))
    P_seen = np.empty((length, m, m))
    M = np.empty((length, m))
    for t in range(length):
        while now <= times[t]:
            s = min(now, len(T) - 1)
            for i in range(m):
                a_left[now, i] = a[i]
                for j in range(m):
                    P_left[now, i, j] = P[i, j]
                    TP[i, j] = 0.0
            for i in range(m):
                a[i] = c[s, i]
                for k in range(m):
                    if T[s, i, k] != 0:  # most transition matrices are sparse
                        a[i] += T[s, i, k] * a_left[now, k]
                        for j in range(m):
                            TP[i, j] += T[s, i, k] * P[k, j]
            for i in range(m):
                for j in range(i + 1):
                    entry = W[s, i, j]
                    for k in range(m):
                        entry += TP[i, k] * T[s, j, k]
                    P[i, j] = P[j, i] = entry
            now += 1
        level = 0.0
        F = H[t]
        for i in range(m):
            a_seen[t, i] = a[i]
            M[t, i] = 0.0
            for j in range(m):
                P_seen[t, i, j] = P[i, j]
                M[t, i] += P[i, j] * Z[t, j]
            level = level + Z[t, i] * a[i]
            F = F + Z[t, i] * M[t, i]
        mean[t], variance[t], v = level, F, y[t] - level
        for i in range(m):
            gain = M[t, i] / F
            a[i] += gain * v
            for j in range(m):
                P[i, j] -= gain * M[t, j]
        if weights[t] != 0:
            total[0] -= 0.5 * weights[t] * (np.log(2 * np.pi * F) + v * v / F)

    da = np.zeros(m)
    dP = np.zeros((m, m))
    dM = np.empty(m)
    for t in range(length - 1 if summing else -1, -1, -1):
        inverse = 1 / variance[t]
        pull = (y[t] - mean[t]) * inverse
        dv = -weights[t] * pull
        dF = 0.5 * weights[t] * (pull * pull - inverse)
        for i in range(m):
            bent = 0.0
            for j in range(m):
                bent += dP[i, j] * M[t, j] * inverse
            dM[i] = da[i] * pull - 2 * bent
            dv = dv + da[i] * M[t, i] * inverse
            dF = dF + (bent - da[i] * pull) * M[t, i] * inverse
        d_y[t] = dv
        d_H[t] = dF
        for i in range(m):
            dM[i] += dF * Z[t, i]
        for i in range(m):
            d_Z[t, i] = dF * M[t, i] - dv * a_seen[t, i]
            da[i] -= dv * Z[t, i]
            for j in range(m):
                d_Z[t, i] += P_seen[t, i, j] * dM[j]
                dP[i, j] += 0.5 * (dM[i] * Z[t, j] + dM[j] * Z[t, i])
        while now > (times[t - 1] + 1 if t else 0):
            now -= 1
            s = min(now, len(T) - 1)
            for i in range(m):
                d_c[s, i], dM[i] = d_c[s, i] + da[i], da[i]
                for j in range(m):
                    d_W[s, i, j] += dP[i, j]
                    TP[i, j] = 0.0
                    for k in range(m):
                        TP[i, j] += dP[i, k] * T[s, k, j]
            for i in range(m):
                da[i] = 0.0
                for j in range(m):
                    da[i] += T[s, j, i] * dM[j]
                    d_T[s, i, j] += dM[i] * a_left[now, j]
                    dP[i, j] = 0.0
                    for k in range(m):
                        d_T[s, i, j] += 2 * TP[i, k] * P_left[now, k, j]
                        dP[i, j] += T[s, k, i] * TP[k, j]
