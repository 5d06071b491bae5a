"""These strategies damage a valid sample in a few places, as text or as a tree.

Hypothesis draws only a seed for each. Left to choose each place, it keeps to a few.
"""

import copy
import gzip
import json
import math
import random
import re

from hypothesis import strategies as st

NUMBERS = [
    *("0", "-1", "-0", "+1", "0.5", "0.0000001", "1e-320", "1e9", "1e12", "1e308", "1e999"),
    *("2147483647", "4294967294", "9223372036854775807", "9" * 30, "9" * 400, "9" * 5000),
    *("nan", "NaN", "inf", "+Inf", "-inf", ".nan", ".inf", "0x1f", "1_000", "1,500", "1.500"),
    *("\u0663", "\u00b2", "\uff11\uff12", "1e1000", "8Ei", "1n", "100m", "5%", "0." + "0" * 400),
]
TIMES = [
    *("0001-01-01T00:00:00Z", "9999-12-31T23:59:59-23:59", "0001-01-01", "2030-02-30 25:61"),
    *("may/12/2030", "may may 1", "03/04/2030", "13.13.13", "203001310900", "1:30", "36500d"),
    *("999-23:59:59", "PT5M", "0s", "Unknown", "UNLIMITED"),
]
MARKS = [
    *"\n\r\t\0\x1b\x85\u2028\ufeff\"'\\,;|:=-[]{}()#%&*!?<>@ ",
    *("", "[1-3]", "[3-1]", "[-]", "[1-999999999]", "&a ", "*a", "<<: ", "---\n", "!!set "),
    *("!!binary ", "!!int ", "!!float ", "!!bool ", "!!timestamp ", "!!omap ", "!x ", "? "),
    *("%YAML 1.3\n---\n", "\\ud800", "\\U7fffffff", "null", "true", "\u00e9", "\u0130", "x" * 300),
]

_VALUES = [
    *(None, True, 0, -1, 0.5, 2**31 - 1, 2**63, 10**400, 1e308, "\ud800", math.nan, math.inf),
    *([], {}, [None], [[]], [{}], {"a": None}, {"": []}, ["a", 1]),
]
_TOKEN = re.compile(r"[\w.]+|\W")
_dice = st.integers(0, 2**64).map(random.Random)

words = st.sampled_from(NUMBERS + TIMES + MARKS) | st.text(max_size=4)


def texts_like(*samples):
    return _dice.map(lambda dice: _damaged_text(dice.choice(samples), dice))


def trees_like(*samples):
    return _dice.map(lambda dice: _damaged_tree(dice.choice(samples), dice))


def files_of(texts):
    return st.builds(_saved, texts, _dice)


def _word(dice):
    return dice.choice(dice.choice([NUMBERS, TIMES, MARKS, MARKS]))


def _damaged_text(text, dice):
    tokens = _TOKEN.findall(text)
    for _ in range(dice.choice([1, 1, 2, 3])):
        at, other = dice.choices(range(len(tokens)), k=2)
        match dice.choice(["replace", "insert", "number"] * 3 + ["copy", "drop", "cut"]):
            case "replace":
                tokens[at] = _word(dice)
            case "insert":
                tokens.insert(at, _word(dice))
            case "number":
                places = [n for n, token in enumerate(tokens) if token[:1].isdecimal()]
                tokens[dice.choice(places or [at])] = dice.choice(NUMBERS + TIMES)
            case "copy":
                tokens[at : at + 1] = tokens[other : other + dice.randint(1, 12)]
            case "drop":
                tokens[at : at + dice.randint(1, 12)] = [""]
            case "cut":
                del tokens[at + 1 :]
    return "".join(tokens)


def _places(tree):
    """Yield each container in the tree with each of its keys."""
    if not isinstance(tree, dict | list):
        return
    keys = tree if isinstance(tree, dict) else range(len(tree))
    for key in keys:
        yield tree, key
        yield from _places(tree[key])


def _damaged_tree(sample, dice):
    tree = json.loads(json.dumps(sample))
    for _ in range(dice.choice([1, 1, 2, 3])):
        if not (places := list(_places(tree))):
            break
        (parent, key), (other, its_key) = dice.choices(places, k=2)
        match dice.choice(["word", "value"] * 2 + ["copy", "drop", "rename"]):
            case "word":
                parent[key] = _word(dice)
            case "copy":
                parent[key] = copy.deepcopy(other[its_key])
            case "drop":
                del parent[key]
            case "rename" if isinstance(parent, dict):
                parent[_word(dice)] = parent.pop(key)
            case _:
                parent[key] = copy.deepcopy(dice.choice(_VALUES))
    return tree


def _saved(text, dice):
    """Return the text as a file's bytes. Most are plain, so that the damage reaches the parser."""
    how = dice.choice(["plain"] * 16 + ["utf-16", "gzip", "torn", "torn gzip"])
    content = text.encode("utf-16" if how == "utf-16" else "utf-8", "surrogatepass")
    content = gzip.compress(content, mtime=0) if "gzip" in how else content
    if "torn" in how:
        at = dice.randint(0, len(content))
        content = content[:at] + dice.randbytes(dice.randint(0, 3)) + content[at + 1 :]
    return content
