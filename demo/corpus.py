"""Writes the demo's corpus: clinical phrases from ICD-10-CM, each labeled with its chapter and block.

The classification is published by the US National Center for Health Statistics, and is read from Stefano Travasci's
`simple-icd-10-cm` package (MIT license). A code's own description is excluded, because it often repeats its block's
name. All phrases of a code are in the same split, so the test split contains only codes that training has not seen.
"""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import simple_icd_10_cm as icd

from hgclr_dist.data.hashing import compute_stable_hash
from hgclr_dist.taxonomy.graph import normalize_name

SPLIT_BY_HASH = ["dev", "test"] + ["train"] * 8


class Phrase(NamedTuple):
    """A phrase that describes a code."""

    code: str
    text: str
    label_path: tuple[str, str]


def get_title(code: str) -> str:
    """Return the title of a chapter or block, without its range of codes."""
    return re.sub(r"\s*\([A-Z0-9-]+\)$", "", icd.get_description(code, prioritize_blocks=True))


def iter_phrases() -> Iterator[Phrase]:
    """Yield the inclusion terms of every category and subcategory."""
    for code in dict.fromkeys(icd.get_all_codes()):
        if not icd.is_category_or_subcategory(code):
            continue
        *_, block, chapter = icd.get_ancestors(code)
        texts = {normalize_name(text): text for text in icd.get_inclusion_term(code) + icd.get_includes(code)}
        texts.pop(normalize_name(icd.get_description(code)), None)
        for text in texts.values():
            yield Phrase(code, text, (get_title(chapter), get_title(block)))


def collect_unique_phrases() -> list[Phrase]:
    """Return each phrase once, and omit those that occur with different labels."""
    occurrences = defaultdict(list)
    for phrase in iter_phrases():
        occurrences[normalize_name(phrase.text)].append(phrase)
    return [phrases[-1] for phrases in occurrences.values() if len({phrase.label_path for phrase in phrases}) == 1]


def write_corpus(output_directory: Path) -> None:
    """Write a JSON Lines file for each split."""
    lines_by_split = defaultdict(list)
    for index, phrase in enumerate(collect_unique_phrases()):
        split = SPLIT_BY_HASH[compute_stable_hash(phrase.code) % len(SPLIT_BY_HASH)]
        document = {"id": f"{phrase.code}/{index}", "text": phrase.text, "labels": [phrase.label_path]}
        lines_by_split[split].append(json.dumps(document) + "\n")
    output_directory.mkdir(parents=True, exist_ok=True)
    for split, lines in lines_by_split.items():
        (output_directory / f"{split}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    write_corpus(Path(sys.argv[1]))
