"""Tells by a key's name whether it only keeps track of its record."""

import re

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_CLASS_WORDS = "label class category topic intent sentiment emotion"
_BOOKKEEPING_WORDS = (
    "id ids idx index uid uuid hash key unnamed row line page paragraph section chapter chunk part shard "
    "source src origin dataset corpus dump crawl url uri link domain site file filename filepath path repo "
    "ext extension format encoding book doc document title author user username creator publisher license "
    "licence version split set subset partition fold batch language lang locale script date datetime time "
    "timestamp created updated year month day score weight count length len size num tokens words chars "
    "meta metadata"
)


def is_bookkeeping(key: str) -> bool:
    words = {word.lower() for word in _WORD.findall(key)}
    return not words.isdisjoint(_BOOKKEEPING_WORDS.split()) and words.isdisjoint(_CLASS_WORDS.split())
