"""Speed-ups as Spec-Bench defines them: the mean of each question's tokens per second, over the baseline's."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from statistics import fmean

from ..core.request import Result
from ..output.objectives import OBJECTIVES

MT_BENCH_CATEGORIES = ("writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities")
SUBTASKS = dict.fromkeys(MT_BENCH_CATEGORIES, "Multi-turn Conversation") | {
    "translation": "Translation",
    "summarization": "Summarization",
    "qa": "Question Answering",
    "math_reasoning": "Mathematical Reasoning",
    "rag": "Retrieval-aug. Generation",
}


def compute_subtask_speedups(pairs: Collection[tuple[Result, Result]]) -> dict[str | None, float]:
    """`pairs` hold a result and its baseline. The key None has the overall speed-up.

    Spec-Bench's own categories are merged into its six subtasks. In any other prompts file, a category is a subtask.
    """
    questions = defaultdict(list)
    for pair in pairs:
        questions[pair[0].category, pair[0].id].append(pair)
    is_spec_bench = all(category in SUBTASKS for category, _ in questions)
    speeds: dict[str | None, list[list[float]]] = {name: [] for name in SUBTASKS.values() if is_spec_bench}
    for (category, _), question_pairs in questions.items():
        if all(question_speeds := [_compute_speed(results) for results in zip(*question_pairs, strict=True)]):
            for name in dict.fromkeys([SUBTASKS[category or ""] if is_spec_bench else category, None]):
                speeds.setdefault(name, []).append(question_speeds)
    return {
        name: fmean(row[0] for row in rows) / fmean(row[1] for row in rows) for name, rows in speeds.items() if rows
    }


def _compute_speed(results: Iterable[Result]) -> float:
    return OBJECTIVES["end_to_end"].compute_value(results) or 0.0
