"""Connectionist temporal classification: a loop over the steps, on all the batch's states."""

from dataclasses import dataclass

import numpy as np

from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.numpy.host import Output, kernel
from anydnn.engines.numpy.tiles import budget, cut
from anydnn.problems.ctc import Ctc, CtcBackward, Rules, paths_shape


@dataclass(frozen=True)
class _States:
    """For each state: its sequence, its class, and how many states lie before and after it."""

    sequence: np.ndarray
    label: np.ndarray
    before: np.ndarray
    after: np.ndarray

    @classmethod
    def of(cls, targets: np.ndarray | None, lengths: np.ndarray, blank: int) -> "_States":
        counts = 2 * lengths + 1
        sequence = np.repeat(np.arange(len(counts)), counts)
        before = np.arange(len(sequence)) - (np.cumsum(counts) - counts)[sequence]
        label = np.full(len(sequence), blank)
        if targets is not None:
            is_used = np.arange(targets.shape[1]) < lengths[:, None] if targets.ndim == 2 else ...
            label[before % 2 == 1] = targets[is_used]
        return cls(sequence, label, before, counts[sequence] - 1 - before)

    def mirrored(self) -> "_States":
        return _States(self.sequence[::-1], self.label[::-1], self.after[::-1], self.before[::-1])


def _weights(target_lengths: np.ndarray, rules: Rules) -> np.ndarray | float:
    return 1 / (np.maximum(target_lengths, 1) * len(target_lengths)) if rules.is_mean else 1.0


def _walk(log_probs: np.ndarray, states: _States, firsts: np.ndarray, paths: np.ndarray) -> None:
    """Fill `paths`. Each sequence starts at its step in `firsts`, and what comes before is junk."""
    may_step = states.before > 0
    may_skip = (states.before > 1) & (states.label != np.roll(states.label, 2))
    start = np.where(states.before < 2, 0, -np.inf)
    first = firsts[states.sequence]
    row = np.full(len(start) + 2, -np.inf)
    for t, step in enumerate(log_probs):
        terms = (
            row[2:],
            np.where(may_step, row[1:-1], -np.inf),
            np.where(may_skip, row[:-2], -np.inf),
        )
        peak = np.maximum(np.maximum(*terms[:2]), np.maximum(terms[2], np.finfo(float).min))
        arriving = peak + np.log(sum(np.exp(term - peak) for term in terms))
        np.copyto(arriving, start, where=first == t)
        paths[t] = row[2:] = arriving + step[states.sequence, states.label].astype(np.float64)


@solves(Ctc, name="steps")
def ctc(problem: Ctc, target: Target) -> Kernel:
    rules = problem.rules

    def run(
        log_probs: np.ndarray,
        input_lengths: np.ndarray,
        target_lengths: np.ndarray,
        paths: Output,
        totals: Output,
        notes: Output,
        losses: Output,
        targets: np.ndarray | None = None,
    ) -> None:
        states = _States.of(targets, target_lengths, rules.blank)
        steps = max(input_lengths.max(), 1)
        tables = paths.array.reshape(paths_shape(problem))[:, :steps, : len(states.label)]
        log_probs = log_probs[:steps]
        _walk(log_probs, states, np.zeros_like(input_lengths), tables[0])
        if len(tables) > 1:
            _walk(log_probs[::-1], states.mirrored(), steps - input_lengths, tables[1, ::-1, ::-1])
        last, ends = input_lengths - 1, np.flatnonzero(states.after == 0)
        on_label = np.where(target_lengths > 0, tables[0, last, ends - 1], -np.inf)
        found = np.logaddexp(tables[0, last, ends], on_label)
        found = np.where(last < 0, np.where(target_lengths > 0, -np.inf, 0), found)
        totals[...] = found
        is_zeroed = rules.zero_infinity & np.isneginf(found)
        losses[...] = np.where(is_zeroed, 0, 0 - found) * _weights(target_lengths, rules)

    return kernel(problem, run)


@solves(CtcBackward, name="steps", blends=True)
def ctc_backward(problem: CtcBackward, target: Target) -> Kernel:
    rules, (steps, batch, classes) = problem.rules, problem.dx.shape
    pieces = cut(0, steps, max(budget() // max(batch * classes, problem.notes.size), 1))

    def run(
        dy: np.ndarray,
        log_probs: np.ndarray,
        input_lengths: np.ndarray,
        target_lengths: np.ndarray,
        paths: np.ndarray,
        totals: np.ndarray,
        notes: np.ndarray,
        dx: Output,
        targets: np.ndarray | None = None,
    ) -> None:
        states = _States.of(targets, target_lengths, rules.blank)
        slopes = -dy.astype(np.float64) * _weights(target_lengths, rules)
        slopes[~np.isfinite(totals)] = np.nan
        lengths = np.where(rules.zero_infinity & np.isneginf(totals), 0, input_lengths)
        total, cell = totals[states.sequence], states.sequence * classes + states.label
        for piece in pieces:
            own = log_probs[piece, states.sequence, states.label].astype(np.float64)
            early, late = paths.reshape(paths_shape(problem))[:, piece, : len(cell)]
            shares = np.where(np.isneginf(own), 0, np.exp(early - own + late - total))
            cells = np.arange(len(own))[:, None] * (batch * classes) + cell
            sums = np.bincount(cells.ravel(), shares.ravel(), len(own) * batch * classes)
            gradient = sums.reshape(-1, batch, classes) * slopes[:, None]
            gradient[np.arange(piece.start, piece.stop)[:, None] >= lengths] = 0
            dx[piece] = gradient

    return kernel(problem, run)
