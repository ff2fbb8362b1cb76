"""A class name means one thing in the whole package."""

import re
from collections import Counter
from pathlib import Path

import pgmlang


def test_no_class_name_is_defined_twice():
    texts = (path.read_text(encoding="utf-8") for path in Path(pgmlang.__file__).parent.rglob("*.py"))
    names = Counter(name for text in texts for name in re.findall(r"^class (\w+)", text, re.MULTILINE))
    assert len(names) > 100
    assert [name for name, count in names.items() if count > 1] == []
