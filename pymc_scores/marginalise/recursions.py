"""Filters that predict each row of the data from the rows before it, with a latent state summed or integrated out.

There are four: for a finite mixture, a switchpoint, a hidden Markov chain, and a linear Gaussian state (Kalman's). Each
takes the arrays that describe its model, and a weight for each row. It has two modes:

- If some weight is not zero, it gives `total` = Σ weights[t] · log p(row t | earlier rows), and for each float argument
  x the gradient `d_x` of that total. Weights of one give the log likelihood.
- If all weights are zero, it gives the prediction for each row, and spends no time on gradients.

Numba compiles them as generalised ufuncs, which broadcast over any leading axes. So a caller passes only the inputs,
and gets back the arguments from `total` on, which the function fills. The loops are written out because Numba is fast
only on those. In the shapes, t counts the rows that are passed, and k the discrete states.
"""

import re
from collections.abc import Callable
from functools import cache

import numpy as np
from numba import guvectorize, njit
from numpy import ndarray as Array
from pytensor.compile.compilelock import lock_ctx

# The largest difference of log densities that is exponentiated. While the odds between states have moved by less than
# this, a state whose probability underflowed to zero is still negligible.
MAX_DRIFT = 300.0


def _gufunc(signature: str, integers: tuple[int, ...]) -> Callable:
    """A decorator that makes a generalised ufunc with this signature, which is compiled when it is first called.

    The arguments at the positions `integers` are int64, and all others are float64.
    """
    types = []
    for position, axes in enumerate(re.findall(r"\((.*?)\)", signature)):
        dtype = "i8" if position in integers else "f8"
        ndim = 1 + axes.count(",")  # Numba passes a scalar output as an array of length 1.
        types.append(f"{dtype}[{','.join([':'] * ndim)}]")

    @cache
    def compile_once(function: Callable) -> Callable:
        # Numba stores a generalised ufunc in two files. If two processes compile it together, each may leave one of
        # them, and that pair crashes every later process that loads it. So they take turns, by PyTensor's file lock.
        with lock_ctx():
            return guvectorize([f"void({','.join(types)})"], signature, cache=True)(function)

    def decorate(function: Callable) -> Callable:
        return lambda *arguments: compile_once(function)(*arguments)

    return decorate


@njit(cache=True, error_model="numpy")
def _softmax(level: Array, share: Array) -> float:
    """Write softmax(level) into `share`, and return logsumexp(level)."""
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
    """The filter for groups of rows, each of which has one unknown discrete state with the log probabilities `prior`.

    States that give a row the same density form a class. `logp[t, c]` is the log density of the t-th row in class c.
    That row is number `rows[t]` of all the data, and in state k its class is `classes[rows[t], k]`. `groups[t]` is its
    group, and `order` sorts the rows by group. `predicted[t, c]` is the log probability of class c, given the earlier
    rows of the group.
    """
    total[0] = 0.0
    d_logp[:] = 0.0
    d_prior[:] = 0.0
    predicted[:] = 0.0
    length, n_classes = logp.shape
    n_states = len(prior)
    summing = weights.any()
    level = np.empty(n_states)  # The joint log density of each state and the group's rows so far.
    share = np.empty(n_states)  # The posterior probability of each state, up to a common factor.
    by_class = np.empty(n_classes)
    first = 0
    while first < length:
        # The rows of this group are order[first:last].
        last = first + 1
        while last < length and groups[order[last]] == groups[order[first]]:
            last += 1
        drift = np.inf  # A bound on how far the log odds have moved since `share` was computed from `level`.
        for k in range(n_states):
            level[k] = prior[k]
        for j in range(first, last):
            t = order[j]
            class_of = classes[rows[t]]
            if summing:
                for k in range(n_states):
                    level[k] += logp[t, class_of[k]]
                # A row's term is log p(rows up to it) − log p(rows before it). In the weighted sum these cancel,
                # except where the weight changes.
                next_weight = weights[order[j + 1]] if j + 1 < last else 0.0
                change = weights[t] - next_weight
                if change != 0:
                    total[0] += change * _softmax(level, share)
                    for k in range(n_states):
                        share[k] *= change
                        d_prior[k] += share[k]
                    for i in range(first, j + 1):
                        earlier_class_of = classes[rows[order[i]]]
                        for k in range(n_states):
                            d_logp[order[i], earlier_class_of[k]] += share[k]
                continue

            # Updating `share` by products needs an exponential only for each class, and not for each state. But a
            # share may underflow, so we go back to the logarithms in `level` whenever the drift is large or NaN.
            top = -np.inf
            bottom = np.inf
            for c in range(n_classes):
                if logp[t, c] > -np.inf:
                    top = max(top, logp[t, c])
                    bottom = min(bottom, logp[t, c])
                else:
                    drift = np.inf
            drift += top - bottom
            by_class[:] = 0.0
            needs_logarithms = not drift <= MAX_DRIFT
            if needs_logarithms:
                # This is a logsumexp within each class, for which `predicted` first holds the largest term.
                predicted[t] = -np.inf
                for k in range(n_states):
                    predicted[t, class_of[k]] = max(predicted[t, class_of[k]], level[k])
                for k in range(n_states):
                    if level[k] > -np.inf:
                        by_class[class_of[k]] += np.exp(level[k] - predicted[t, class_of[k]])
                log_evidence = _softmax(level, share)
                for c in range(n_classes):
                    predicted[t, c] += np.log(by_class[c]) - log_evidence
            else:
                # `by_class` first holds the mass of each class, and then the factor by which this row updates it.
                for k in range(n_states):
                    by_class[class_of[k]] += share[k]
                scale = 1 / by_class.sum()
                for c in range(n_classes):
                    predicted[t, c] = np.log(by_class[c] * scale)
                    by_class[c] = np.exp(logp[t, c] - top) * scale
                for k in range(n_states):
                    share[k] *= by_class[class_of[k]]
            for k in range(n_states):
                level[k] += logp[t, class_of[k]]
            if needs_logarithms:
                _softmax(level, share)
                drift = 0.0
        first = last


def switchpoint(logp: Array, prior: Array, weights: Array, rows: Array, firsts: Array) -> tuple[Array, ...]:
    """The filter for one unknown switchpoint, which lies just before row `firsts[k]` with log probability `prior[k]`.

    `logp[t]` holds two log densities of row number `rows[t]`: before the switch, and after it. The result is (total,
    d_logp, d_prior, predicted), where `predicted[t]` holds the log probabilities of those two cases.
    """
    rows = rows.ravel()
    firsts = firsts.ravel()
    if (np.diff(rows) >= 0).all():
        return _switchpoint(logp, prior, weights, np.searchsorted(rows, firsts))
    # Rows that are out of time order need the general filter, with all of them in one group.
    classes = np.where(np.arange(rows.max() + 1)[:, None] >= firsts, 1, 0)
    return mixture(logp, prior, weights, rows, np.zeros_like(rows), np.arange(len(rows)), classes)


@_gufunc("(t,c),(k),(t),(k)->(),(t,c),(k),(t,c)", integers=(3,))
def _switchpoint(
    logp: Array, prior: Array, weights: Array, firsts: Array,
    total: Array, d_logp: Array, d_prior: Array, predicted: Array,
) -> None:  # fmt: skip
    """The switchpoint filter for rows in time order, where `firsts` are positions among the rows that are passed.

    A row is *early* if it comes before the switch, and *late* otherwise.

    Its cost grows as rows + states, and not as their product. All the states that have not yet switched give the past
    rows the same density, and all those that have switched give the future rows the same density.
    """
    total[0] = 0.0
    d_logp[:] = 0.0
    d_prior[:] = 0.0
    predicted[:] = 0.0
    length = len(logp)
    n_states = len(prior)
    if not weights.any():
        switches_at = np.full(length + 1, -np.inf)  # The log prior probability that t is the first late row.
        switches_later = np.full(length + 1, -np.inf)  # The same for a first late row beyond t.
        for k in range(n_states):
            switches_at[firsts[k]] = np.logaddexp(switches_at[firsts[k]], prior[k])
        for t in range(length - 1, -1, -1):
            switches_later[t] = np.logaddexp(switches_later[t + 1], switches_at[t + 1])
        unswitched = 0.0  # The log density of the past rows if all are early, less their log marginal density.
        switched = -np.inf  # The log posterior probability that the switch has happened.
        for t in range(length):
            switched = np.logaddexp(switched, unswitched + switches_at[t])
            normaliser = np.logaddexp(switched, unswitched + switches_later[t])
            predicted[t, 0] = unswitched + switches_later[t] - normaliser
            predicted[t, 1] = switched - normaliser
            unswitched = unswitched - normaliser + logp[t, 0]
            switched = switched - normaliser + logp[t, 1]
        return

    level = np.empty(n_states)
    share = np.empty(n_states)
    for end in range(1, length + 1):
        # As in `mixture`, the marginal density of the first `end` rows is needed only where the weight changes.
        next_weight = weights[end] if end < length else 0.0
        change = weights[end - 1] - next_weight
        if change == 0:
            continue
        # fit[s] is the log likelihood of those rows if s is the first late one. It is summed from both ends, since
        # subtracting a log density that is huge or infinite would spoil it.
        fit = np.zeros(end + 1)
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

        # The gradient in a row's two log densities is the posterior probability that the row is early, or late.
        mass = np.zeros(end + 1)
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
    """The forward recursion of a hidden Markov model, with the probabilities `initial` and the transition matrix `P`.

    Row t is seen at `times[t]`, which never decreases, and has the log density `logp[t, k]` in state k.
    `predicted[t, k]` is the log probability of that state, given the earlier rows. The gradients come from the chain
    rule, applied to the steps of the recursion in reverse order.
    """
    total[0] = 0.0
    d_logp[:] = 0.0
    d_P[:] = 0.0
    predicted[:] = 0.0
    length, size = logp.shape
    summing = weights.any()
    state = initial.copy()  # The probability of each state at the time `now`, given the rows so far.
    now = 0
    # The backward pass needs the probabilities before each transition and before each row.
    before_transition = np.empty((times[-1] + 1, size))
    before_row = np.empty((length, size))
    ratio = np.empty((length, size))  # A row's density in each state, divided by its predictive density.
    for t in range(length):
        while now < times[t]:  # state ← state @ P
            for j in range(size):
                before_transition[now, j] = state[j]
            for j in range(size):
                state[j] = 0.0
                for i in range(size):
                    state[j] += before_transition[now, i] * P[i, j]
            now += 1
        # Bayes' rule takes in row t. Densities are relative to the highest in a possible state, to avoid underflow.
        top = -np.inf
        density = 0.0
        for k in range(size):
            if state[k] > 0:
                top = max(top, logp[t, k])
        for k in range(size):
            before_row[t, k] = state[k]
            ratio[t, k] = np.exp(min(logp[t, k] - top, MAX_DRIFT))
            density += state[k] * ratio[t, k]
            predicted[t, k] = 0.0 if summing else np.log(state[k])
        for k in range(size):
            ratio[t, k] /= density
            state[k] *= ratio[t, k]
        if weights[t] != 0:
            total[0] += weights[t] * (top + np.log(density))

    # On the way back, `d_initial` holds the gradient in the current `state`. At time zero, that state is `initial`.
    d_initial[:] = 0.0
    if not summing:
        return
    d_next = np.empty(size)
    for t in range(length - 1, -1, -1):
        d_log_density = weights[t]
        for k in range(size):
            d_log_density -= d_initial[k] * before_row[t, k] * ratio[t, k]
        for k in range(size):
            d_initial[k] = (d_initial[k] + d_log_density) * ratio[t, k]
            d_logp[t, k] = d_initial[k] * before_row[t, k]
        previous_time = times[t - 1] if t > 0 else 0
        while now > previous_time:
            now -= 1
            for j in range(size):
                d_next[j] = d_initial[j]
            for i in range(size):
                d_initial[i] = 0.0
                for j in range(size):
                    d_P[i, j] += before_transition[now, i] * d_next[j]
                    d_initial[i] += P[i, j] * d_next[j]


@_gufunc("(t),(t,m),(t),(l,m,m),(l,m),(l,m,m),(t),(t)->(),(t),(t,m),(t),(l,m,m),(l,m),(l,m,m),(t),(t)", integers=(7,))
def kalman(
    y: Array, Z: Array, H: Array, T: Array, c: Array, W: Array, weights: Array, times: Array,
    total: Array, d_y: Array, d_Z: Array, d_H: Array, d_T: Array, d_c: Array, d_W: Array, mean: Array, variance: Array,
) -> None:  # fmt: skip
    """The Kalman filter for a state x of length m, which gives the predictive `mean` and `variance` of each y[t].

    The state starts at zero. At each time 0, 1, 2, ... it moves by x ← Tx + c + N(0, W). Row t is seen after the move
    at `times[t]`, which never decreases, as y[t] = Z[t]·x + N(0, H[t]). T, c and W have a leading axis of time, whose
    last entry holds for all later times. The gradients come from the chain rule, applied to the steps in reverse order.
    """
    total[0] = 0.0
    d_y[:] = 0.0
    d_Z[:] = 0.0
    d_H[:] = 0.0
    d_T[:] = 0.0
    d_c[:] = 0.0
    d_W[:] = 0.0
    length, m = Z.shape
    summing = weights.any()
    now = 0  # The time of the next move.
    a = np.zeros(m)  # The mean of the state, given the rows so far.
    P = np.zeros((m, m))  # Its covariance.
    TP = np.empty((m, m))
    # The backward pass needs a and P as they were before each move and before each row.
    a_before_move = np.empty((times[-1] + 1, m))
    P_before_move = np.empty((times[-1] + 1, m, m))
    a_before_row = np.empty((length, m))
    P_before_row = np.empty((length, m, m))
    M = np.empty((length, m))  # P·Z[t], the covariance of the state with y[t].
    for t in range(length):
        # Move up to the time of this row: a ← Ta + c and P ← TPTᵀ + W.
        while now <= times[t]:
            s = min(now, len(T) - 1)
            for i in range(m):
                a_before_move[now, i] = a[i]
                for j in range(m):
                    P_before_move[now, i, j] = P[i, j]
                    TP[i, j] = 0.0
            for i in range(m):
                a[i] = c[s, i]
                for k in range(m):
                    if T[s, i, k] != 0:  # Most transition matrices are sparse.
                        a[i] += T[s, i, k] * a_before_move[now, k]
                        for j in range(m):
                            TP[i, j] += T[s, i, k] * P[k, j]
            for i in range(m):
                for j in range(i + 1):
                    entry = W[s, i, j]
                    for k in range(m):
                        entry += TP[i, k] * T[s, j, k]
                    P[i, j] = entry
                    P[j, i] = entry
            now += 1

        # Predict the row: its mean is Z·a, and its variance is F = Z·M + H.
        prediction = 0.0
        F = H[t]
        for i in range(m):
            a_before_row[t, i] = a[i]
            M[t, i] = 0.0
            for j in range(m):
                P_before_row[t, i, j] = P[i, j]
                M[t, i] += P[i, j] * Z[t, j]
            prediction = prediction + Z[t, i] * a[i]
            F = F + Z[t, i] * M[t, i]
        mean[t] = prediction
        variance[t] = F

        # Condition on the row, whose error of prediction is v: a ← a + Mv/F and P ← P − MMᵀ/F.
        v = y[t] - prediction
        for i in range(m):
            gain = M[t, i] / F
            a[i] += gain * v
            for j in range(m):
                P[i, j] -= gain * M[t, j]
        if weights[t] != 0:
            total[0] -= 0.5 * weights[t] * (np.log(2 * np.pi * F) + v * v / F)

    if not summing:
        return
    # In the backward pass, da, dP, dM, dv and dF are the gradients of the total in a, P, M, v and F.
    da = np.zeros(m)
    dP = np.zeros((m, m))
    dM = np.empty(m)
    da_after_move = np.empty(m)
    dP_T = np.empty((m, m))  # The product dP·T.
    for t in range(length - 1, -1, -1):
        # Go back through the row's log density, and through the conditioning on it.
        precision = 1 / variance[t]
        v_over_F = (y[t] - mean[t]) * precision
        dv = -weights[t] * v_over_F
        dF = 0.5 * weights[t] * (v_over_F * v_over_F - precision)
        for i in range(m):
            dP_gain = 0.0  # Element i of dP·M/F.
            for j in range(m):
                dP_gain += dP[i, j] * M[t, j] * precision
            dM[i] = da[i] * v_over_F - 2 * dP_gain
            dv = dv + da[i] * M[t, i] * precision
            dF = dF + (dP_gain - da[i] * v_over_F) * M[t, i] * precision

        # Go back through the prediction.
        d_y[t] = dv
        d_H[t] = dF
        for i in range(m):
            dM[i] += dF * Z[t, i]
        for i in range(m):
            d_Z[t, i] = dF * M[t, i] - dv * a_before_row[t, i]
            da[i] -= dv * Z[t, i]
            for j in range(m):
                d_Z[t, i] += P_before_row[t, i, j] * dM[j]
                dP[i, j] += 0.5 * (dM[i] * Z[t, j] + dM[j] * Z[t, i])

        # Go back through the moves since the previous row.
        first_move = times[t - 1] + 1 if t > 0 else 0
        while now > first_move:
            now -= 1
            s = min(now, len(T) - 1)
            for i in range(m):
                d_c[s, i] += da[i]
                da_after_move[i] = da[i]
                for j in range(m):
                    d_W[s, i, j] += dP[i, j]
                    dP_T[i, j] = 0.0
                    for k in range(m):
                        dP_T[i, j] += dP[i, k] * T[s, k, j]
            for i in range(m):
                da[i] = 0.0
                for j in range(m):
                    da[i] += T[s, j, i] * da_after_move[j]
                    d_T[s, i, j] += da_after_move[i] * a_before_move[now, j]
                    dP[i, j] = 0.0
                    for k in range(m):
                        d_T[s, i, j] += 2 * dP_T[i, k] * P_before_move[now, k, j]
                        dP[i, j] += T[s, k, i] * dP_T[k, j]
