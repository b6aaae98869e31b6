"""Classifies a column by its name, and by the format of its labels, as a possible identifier."""

import enum
import re
from collections import Counter

from adaptnet.data.source import Column

_SUBJECT_NOUNS = (
    "patient|subject|subj|participant|respondent|person|individual|user|customer|cust|client"
    "|student|pupil|speaker|volunteer|donor"
)
# Without a suffix such as "id", these may also name a count or an ordinary category.
_UNIT_NOUNS = (
    "member|employee|household|family|account|player|driver|child|mother|animal|case|sample"
    "|specimen|session|visit|order|device|machine|unit|serial|batch|lot|policy|loan|record"
)
_CATALOG_NOUNS = (
    "country|nation|state|province|region|county|district|city|town|municipality|zone"
    "|location|zip|zipcode|postal|postcode|fips|iso|store|shop|branch|outlet|station|airport|site"
    "|school|hospital|company|firm|team|department|dept|product|item|sku|article|brand|model"
    "|category|type|class|species|genre|industry|occupation|diagnosis|merchant|vendor|supplier"
    "|movie"
)
_TIME_NOUNS = "year|yr|quarter|month|week|day|date|hour|time|period"
_ID_WORDS = "id|uid|uuid|guid|key|identifier"
_NUMBER_WORDS = f"{_ID_WORDS}|no|nr|num|number|code|ref|name|hash"
_SUBJECT_PATTERN = re.compile(rf"(^| )({_SUBJECT_NOUNS}) ?({_NUMBER_WORDS})$|^({_SUBJECT_NOUNS})$")
_CATALOG_PATTERN = re.compile(
    rf"(^| )({_CATALOG_NOUNS}) ?({_NUMBER_WORDS})?$|^id ({_CATALOG_NOUNS})$"
)
_ID_PATTERN = re.compile(
    rf"(^| )({_ID_WORDS}|mrn|ssn|pid|patid|usubjid)$|^id |^nr$"
    rf"|(^| )({_UNIT_NOUNS}) ?({_NUMBER_WORDS})$"
)
_TIME_PATTERN = re.compile(rf"(^| )({_TIME_NOUNS})s?( |$)|date(time)?$")
_WORD_PATTERN = re.compile(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*")

_HEX_PATTERN = re.compile(r"(?i)[0-9a-f-]{8,}")
_SAMPLE_LEVEL_COUNT, _MIN_FORMAT_FRACTION = 200, 0.9


class NameKind(enum.IntEnum):
    """What a column's name suggests. A higher value is stronger evidence of an entity."""

    TIME = 0
    OTHER = 1
    CATALOG = 2  # a country or a product: new rows may have known values or new ones
    ID = 3
    SUBJECT = 4  # a patient or a customer


def is_generated_name(name: str) -> bool:
    """Check for a name such as x3, which an array's or a headerless table's column gets."""
    return re.fullmatch(r"(x|column)?\d*", name) is not None


def classify_name(name: str) -> NameKind:
    if is_generated_name(name):
        return NameKind.OTHER
    words = " ".join(_WORD_PATTERN.findall(name.replace("#", " no"))).lower()
    patterns = (
        (_SUBJECT_PATTERN, NameKind.SUBJECT),
        (_TIME_PATTERN, NameKind.TIME),
        (_CATALOG_PATTERN, NameKind.CATALOG),
        (_ID_PATTERN, NameKind.ID),
    )
    return next((kind for pattern, kind in patterns if pattern.search(words)), NameKind.OTHER)


def has_id_format(column: Column) -> bool:
    """Check for labels that differ only in their digits, as P17 and P204 do, or are hashes."""
    labels = list(map(str, column.levels[:: 1 + len(column.levels) // _SAMPLE_LEVEL_COUNT]))
    formats = Counter(map(_get_label_format, labels))
    label_format, count = formats.most_common(1)[0] if labels else ("", 0)
    # 10-19 and 2021-03 are ranges and periods.
    is_id = "0" in label_format and not re.fullmatch(r"\W*0\W+0\W*", label_format)
    return is_id and count >= _MIN_FORMAT_FRACTION * len(labels)


def _get_label_format(label: str) -> str:
    if _HEX_PATTERN.fullmatch(label):
        return "0"
    return re.sub(r"[^\W\d]+", "a", re.sub(r"\d+", "0", label))
