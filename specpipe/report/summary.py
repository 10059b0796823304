"""States each ranking's verdict in words."""

from dataclasses import dataclass

from ..output.objectives import Objective
from .ranking import Ranking

MAX_NAMED_TIES = 12


@dataclass(frozen=True)
class Summary:
    text: str
    command: str  # of the best run


def summarise_ranking(ranking: Ranking, objective: Objective) -> Summary:
    best, tied = ranking.best.run, ranking.tied
    sentences = [f"For {ranking.label}:"] if ranking.label else []
    if tied:
        names = [entry.run.name for entry in (ranking.best, *tied)]
        listed = ", ".join(names[:MAX_NAMED_TIES]) + f" and {len(names) - MAX_NAMED_TIES} more" * (
            len(names) > MAX_NAMED_TIES
        )
        sentences.append(f"No winner by {objective.title}: jobs {listed} are tied.")
        if "baseline" not in best.metrics:
            sentences.append("These runs have no baseline that corrects for drift; task=bench has one.")
        elif any(entry.run.control_key == best.control_key for entry in tied):
            sentences.append("More prompts or task.repeats may separate them.")
        else:
            sentences.append("Their baselines differ, so the intervals include the machine's drift.")
        sentences.append(f"Job {best.name} has the best estimate.")
    elif len(ranking.entries) > 1:
        sentences.append(f"The winner by {objective.title} is job {best.name}.")
    else:
        sentences.append(f"Job {best.name} is the only ranked run.")
    if ranking.entries[0] is not ranking.best:
        sentences.append("Faster runs with a lossy verifier are excluded.")
    interval = best.metrics.get("speedups", {}).get(objective.name, {}).get("interval")
    if interval and interval[1] < 1 and best.metrics.get("mode") != "none":
        sentences.append("It is slower than its baseline, which is mode=none.")
    if best.agreement:
        sentences.append(f"Its precision can change the output: {best.agreement}.")
    if best.metrics["shared_cores"]:
        sentences.append("Its timing shared cores with other processes.")
    return Summary(" ".join(sentences), best.command or f"Its directory records no command; its settings: {best.label}")
