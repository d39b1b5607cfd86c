"""Reads a row's evidence: the facts, as triples or as sentences, that a completion must be grounded in."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from sapwood.data.columns import first_of, is_blank, lookup
from sapwood.data.templates import as_text
from sapwood.errors import BadInput

COLUMNS = ("triples", "tripleset", "evidence")
_MAX_FACTS = 256
# A triple that is written as an object may use any of these keys for its three parts.
_PART_KEYS = (("subject", "head"), ("relation", "predicate", "property"), ("object", "value", "tail"))


class Triple(NamedTuple):
    """One fact of a knowledge graph, such as ("Paris", "capital of", "France")."""

    subject: str
    relation: str
    object: str


Evidence = tuple[Triple, ...] | tuple[str, ...]


def evidence_column(row: Mapping[str, Any]) -> str | None:
    """Returns the name of the first evidence column that is not blank, if the row has one."""
    return next((name for name in COLUMNS if not is_blank(_array_to_list(lookup(row, name)))), None)


def read_evidence(place: str, row: Mapping[str, Any]) -> Evidence:
    """Returns the row's triples or sentences. Raises BadInput if they are missing or malformed."""
    column = evidence_column(row)
    if column is None:
        raise BadInput(
            f"{place}: the row has no evidence. Give it `triples`, a list of [subject, relation, object], "
            f"or `evidence`, a list of sentences; it has: {', '.join(map(str, row)):.200}"
        )
    facts = _array_to_list(lookup(row, column))
    if isinstance(facts, str):
        facts = [line for line in facts.splitlines() if line.strip()]
    if not isinstance(facts, list | tuple) or len(facts) > _MAX_FACTS:
        raise BadInput(
            f"{place}: `{column}` must be a list of at most {_MAX_FACTS} facts (got {facts!r:.60})"
        )
    if column == "evidence" and all(isinstance(fact, str) for fact in facts):
        sentences = tuple(fact.strip() for fact in facts if any(map(str.isalnum, fact)))
        if not sentences:
            raise BadInput(f"{place}: `evidence` holds no words")
        return sentences
    return tuple(
        _read_triple(f"{place}: `{column}`, fact {number}", fact) for number, fact in enumerate(facts, 1)
    )


def as_prompt(evidence: Evidence) -> str:
    """Writes the evidence as text, which serves as the prompt of a row that has no other."""
    if isinstance(evidence[0], str):
        return " ".join(map(str, evidence))
    return " ; ".join(" | ".join(triple) for triple in evidence)


def _array_to_list(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _read_triple(place: str, fact: Any) -> Triple:
    """Reads a triple from a list, an object, or text of the form "subject | relation | object"."""
    parts = _array_to_list(fact)
    if isinstance(parts, str):
        parts = parts.split("|")
    elif isinstance(parts, Mapping):
        parts = [first_of(fact, keys)[1] for keys in _PART_KEYS]
    has_three_parts = isinstance(parts, list | tuple) and len(parts) == 3
    if not has_three_parts or any(is_blank(part) or isinstance(part, list | tuple | dict) for part in parts):
        raise BadInput(f"{place} needs a subject, a relation and an object (got {fact!r:.80})")
    return Triple(*(as_text(part).strip() for part in parts))
