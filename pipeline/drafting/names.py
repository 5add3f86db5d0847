"""What a column's name suggests about its role."""

import re

ID_WORDS = {"id", "ids", "uid", "uuid", "key", "code", "zip", "zipcode", "hash", "sku", "ip"}
"""A column of integers whose name ends in one of these words is taken for ids."""
THING_WORDS = {"user", "item", "movie", "product", "ad", "campaign", "advertiser", "site", "app"}
"""These last words also suggest ids, and outweigh a number word earlier in the name."""
THING_WORDS |= {"category", "brand", "device", "city", "country", "region", "type", "year", "shop"}
THING_WORDS |= {"publisher", "creative", "customer", "session", "channel", "os", "seller", "slot"}
NUMBER_WORDS = {"count", "cnt", "num", "n", "total", "sum", "price", "cost", "amount", "age", "bid"}
"""A column of integers with one of these words in its name is taken for a quantity."""
NUMBER_WORDS |= {"duration", "length", "size", "score", "views", "clicks", "impressions", "days"}
NUMBER_WORDS |= {"seconds", "minutes", "hours", "cents", "ms", "visits", "income", "distance"}
NUMBER_WORDS |= {"candidates"}
TIME_WORDS = {"time", "timestamp", "ts", "date", "datetime", "dt", "day", "hour", "at", "epoch"}

# The patterns below match a name's words, joined by spaces.
USER = r"(.* )?(user|customer|visitor|member|u)( ?(id|uid|uuid|key|hash))|user|customer|uid"
ITEM = (
    r"(.* )?(item|product|article|news|video|movie|ad|creative|doc|document|post|song|track|listing"
    r"|content|sku|story|offer)( ?(id|uuid|key|hash))?"
)
REQUEST = (
    r"(.* )?(request|req|impression|query|search|srch|auction|page ?view|slate) ?(id|uuid|key)"
    r"|request|impression|qid"
)
SESSION = r"(.* )?(session|visit) ?(id|uuid|key)|session"
POSITION = r"((display|item|list|ad|slot|rank|result|shown) )?(position|slot)|pos|(display )?rank"
OUTCOME = (
    r"\b(click(ed)?|(dis)?liked?|hated?|follow(ed)?|comment(ed)?|forward(ed)?|shared?|skip(ped)?"
    r"|favou?rited?|collect(ed)?|purchased?|bought|buy|order(ed)?|book(ed|ing)|conver(ted|sion)"
    r"|cart|install(ed)?|subscribed?|revenue|gmv|rating|dwell|stay|watch(ed)?|play(ed)?|scroll"
    r"|finish(ed)?|completed?|enter(ed)?|long view|read ?time|(watch|play|dwell)time)\b"
)
"""What a user does after an item is shown."""
BEFOREHAND = (
    r"\b(count|cnt|num|n|total|sum|avg|average|mean|median|rate|ctr|range|hist|history|last|prev"
    r"|previous|past|prior|days?|d|h|pred|predicted|score|prob|id|ids|type|level"
    r"|sort|window|size|of|mode|status)\b"
)
"""With one of these, the name is of a statistic or a prediction, such as `like_count_7d`."""


def words(name: str) -> list[str]:
    """Splits a column's name into lower-case words, at capitals and at anything but a letter."""
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())


def is_named(name: str, pattern: str) -> bool:
    return bool(re.fullmatch(pattern, " ".join(words(name))))


def names_an_id(name: str) -> bool:
    last = "".join(words(name)[-1:])
    return last in ID_WORDS or (last not in NUMBER_WORDS and bool(re.search(r"[a-z]{4}id$", last)))


def names_an_outcome(name: str) -> bool:
    text = " ".join(words(name))
    return bool(re.search(OUTCOME, text)) and not re.search(BEFOREHAND, text)
