"""Reads the evidence of a row: a graph of triples, or a list of sentences."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from sapwood.data.columns import first_of, is_blank, lookup
from sapwood.data.templates import as_text
from sapwood.errors import BadInput

COLUMNS = ("triples", "tripleset", "evidence")
MOST_FACTS = 256
_FIELDS = (("subject", "head"), ("relation", "predicate", "property"), ("object", "value", "tail"))


class Triple(NamedTuple):
    subject: str
    relation: str
    object: str


Evidence = tuple[Triple, ...] | tuple[str, ...]


def evidence_column(row: Mapping[str, Any]) -> str | None:
    return next((name for name in COLUMNS if not is_blank(_listed(lookup(row, name)))), None)


def read_evidence(place: str, row: Mapping[str, Any]) -> Evidence:
    if (column := evidence_column(row)) is None:
        raise BadInput(
            f"{place}: the row has no evidence. Give it `triples`, a list of [subject, relation, object], "
            f"or `evidence`, a list of sentences; it has: {', '.join(map(str, row)):.200}"
        )
    facts = _listed(lookup(row, column))
    if isinstance(facts, str):
        facts = [line for line in facts.splitlines() if line.strip()]
    if not isinstance(facts, list | tuple) or len(facts) > MOST_FACTS:
        raise BadInput(
            f"{place}: `{column}` must be a list of at most {MOST_FACTS} facts (got {facts!r:.60})"
        )
    if column == "evidence" and all(isinstance(fact, str) for fact in facts):
        if sentences := tuple(fact.strip() for fact in facts if any(map(str.isalnum, fact))):
            return sentences
        raise BadInput(f"{place}: `evidence` holds no words")
    return tuple(_triple(f"{place}: `{column}`, fact {n}", fact) for n, fact in enumerate(facts, 1))


def as_prompt(evidence: Evidence) -> str:
    if isinstance(evidence[0], str):
        return " ".join(map(str, evidence))
    return " ; ".join(" | ".join(triple) for triple in evidence)


def _listed(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _triple(place: str, fact: Any) -> Triple:
    parts = _listed(fact)
    if isinstance(parts, str):
        parts = parts.split("|")
    elif isinstance(parts, Mapping):
        parts = [first_of(fact, names)[1] for names in _FIELDS]
    is_whole = isinstance(parts, list | tuple) and len(parts) == 3
    if not is_whole or any(is_blank(part) or isinstance(part, list | tuple | dict) for part in parts):
        raise BadInput(f"{place} needs a subject, a relation and an object (got {fact!r:.80})")
    return Triple(*(as_text(part).strip() for part in parts))
