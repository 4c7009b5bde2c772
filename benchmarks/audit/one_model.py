"""The audit of one generated model, as a worker process runs it."""

import argparse
import time

import pandas as pd
import torch

from benchmarks.audit import generator, scoring, truth
from benchmarks.audit.problem import Problem


def print_bad_rows(problem: Problem, summary: pd.DataFrame, score: scoring.Score, most: int) -> None:
    print(f"\n{problem.text}")
    for _, cell in score.wrong.head(most).iterrows():
        how = ", ".join(f"{name} {summary[name][cell['row']]}" for name in ("method", "ess", "k_hat"))
        print(f"  {scoring.describe_cell(cell)}; {how}\n    y = {problem.y[cell['row']].tolist()}")
    for row in score.withheld.index[:most]:
        print(f"  row {row}: {summary['verdict'][row]}: {summary['reason'][row]}\n    y = {problem.y[row].tolist()}")
    print()


def audit(options: argparse.Namespace, seed: int) -> tuple[scoring.Score, float, float]:
    """One model's score, and the CPU seconds of its answers and of its truths."""
    torch.set_num_threads(1)
    started = time.process_time()
    problem = generator.generate(seed, options.rows)
    exact = truth.cached(problem, truth.Settings(), options.cache, generator.VERSION)
    truth_seconds = time.process_time() - started
    summary, seconds = scoring.answer(problem)
    score = scoring.judge(summary, exact)
    if options.verbose or len(score.wrong) or len(score.withheld):
        print(f"seed {seed}, {problem.kind}, {seconds:.1f} s: {scoring.describe(score)}", flush=True)
    if options.verbose:
        print_bad_rows(problem, summary, score, options.examples)
    return score, seconds, truth_seconds
