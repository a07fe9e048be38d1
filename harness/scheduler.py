"""Run evaluation jobs: test scores before training splits, distributed over processes, optionally isolated."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial

from dataset_builder.common.progress import log_message
from harness.data.locate import DatasetLike, open_dataset
from harness.data.split import Dataset
from harness.results.result import Result
from harness.results.store import ResultStore
from harness.runtime.processes import ProcessGroup, disable_work_sharing, get_launched_group, is_main_process
from harness.sources.source import Source

from .errors import Unfinished, get_first_line
from .evaluation import Evaluation, EvaluationPlan


@dataclass(frozen=True)
class Job:
    """One model. It has one source, and so one result, for each requested layer and tap."""

    name: str
    open_sources: Callable[[DatasetLike], tuple[Sequence[Source], Dataset]]


@dataclass(frozen=True)
class JobOutcome:
    results: list[Result]  # a failed job's results have the test scores, if only its training split failed
    error_message: str | None = None  # set if and only if the job failed


def run_evaluations(
    jobs: Sequence[Job], plan: EvaluationPlan, report_error: Callable[[Exception], None] | None = None
) -> Iterator[tuple[Job, JobOutcome]]:
    """Yield each job with its outcome as it finishes. All test scores are saved before any training split is run.

    By default an exception propagates. With `report_error`, jobs are isolated: an exception goes to that function and
    fails only its job, and a model's own output goes to standard error.
    """
    get_dataset = cache(partial(open_dataset, plan.dataset))

    @lru_cache(maxsize=1 if len(jobs) == 1 else 0)  # a single model is loaded once; several are released in turn
    def open_evaluations(job: Job) -> list[Evaluation]:
        sources, dataset = job.open_sources(get_dataset)
        return [Evaluation(source, dataset, plan) for source in sources]

    def run_stage(compute_scores: Callable[[Evaluation], Result], job: Job) -> JobOutcome:
        try:
            with redirect_stdout(sys.stderr) if report_error else nullcontext():
                return JobOutcome([result for result in map(compute_scores, open_evaluations(job)) if result.scores])
        except Exception as error:
            if not report_error:
                raise
            report_error(error)
            results = [error.result] if isinstance(error, Unfinished) and error.result.scores else []
            return JobOutcome(results, get_first_line(error))

    remaining_jobs = list(jobs)
    if len({score.needs_training_split for score in plan.scores}) > 1:
        for job, outcome in _run_distributed_jobs(jobs, partial(run_stage, Evaluation.compute_test_scores), plan):
            if outcome.error_message:
                remaining_jobs.remove(job)
                yield job, outcome
            elif len(jobs) > 1 and outcome.results and is_main_process() and get_dataset().has_training_split:
                log_message("\n".join(f"{result}\n" for result in outcome.results))
    yield from _run_distributed_jobs(remaining_jobs, partial(run_stage, Evaluation.compute_all_scores), plan)


def run_evaluation(job: Job, plan: EvaluationPlan) -> list[Result]:
    """Run one job, and let its exceptions propagate."""
    [(_, outcome)] = run_evaluations([job], plan)
    return outcome.results


def evaluate_source(source: Source, dataset: Dataset, plan: EvaluationPlan) -> Result:
    return run_evaluation(Job(source.provenance.model.name, lambda _: ([source], dataset)), plan)[0]


def _run_distributed_jobs(
    jobs: Sequence[Job], run_job: Callable[[Job], JobOutcome], plan: EvaluationPlan
) -> Iterator[tuple[Job, JobOutcome]]:
    """Give each launched process one job at a time. With fewer jobs than processes, they divide each job's images."""
    processes = get_launched_group() if len(jobs) > 1 else ProcessGroup()
    if not 1 < processes.size <= len(jobs):
        yield from ((job, run_job(job)) for job in jobs)
        return

    def run_assigned_job(batch: Sequence[Job]) -> JobOutcome:
        with disable_work_sharing():
            return run_job(batch[processes.rank]) if processes.rank < len(batch) else JobOutcome([])

    store = ResultStore(plan.output_directory, ProcessGroup())
    for start_index in range(0, len(jobs), processes.size):
        batch = jobs[start_index : start_index + processes.size]
        outcomes = processes.run_and_gather(repr([job.name for job in batch]), partial(run_assigned_job, batch))
        for job, outcome in zip(batch, outcomes, strict=False):
            # Rank 0 stores every result, because the other ranks may not share its file system.
            if processes.rank == 0:
                outcome = replace(outcome, results=[*map(store.save_received_result, outcome.results)])
            yield job, outcome
