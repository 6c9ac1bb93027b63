"""Escape the text in a CSV or TSV cell that a spreadsheet would evaluate or change."""

import re

_MONTH = (
    r"(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    r"|oct(ober)?|nov(ember)?|dec(ember)?)"
)
_DATE_PART = r"(0*\d\d?|(19|[2-9]\d)\d\d)"
_TIME = r"\d+(:\d+){1,2}(\.\d+)?( ?[ap]m)?|\d\d? [ap]m?"
_CONVERTED_PATTERN = re.compile(
    "|".join(
        (
            r"\s*[=+\-@].*",
            r"\(?[$€£]?([.,]\d+|\d+([ .,]\d+)*[.,]?)(e[+-]?\d+)? ?[%€]?\)?",
            rf"({_DATE_PART}( ?[-/] ?{_DATE_PART}){{1,2}})( ({_TIME}))?|{_TIME}|\d+ \d+/\d+",
            rf"\d+[ /-]?{_MONTH}([ /-]?\d+)?|{_MONTH}[ /-]?\d+(, ?\d+)?",
            r"true|false",
        )
    ),
    re.IGNORECASE | re.DOTALL,
)
# A spreadsheet saves these as it read them. From 12 digits, it uses scientific notation.
_PRESERVED_PATTERN = re.compile(r"0|-?[1-9]\d{0,10}|TRUE|FALSE")
# Other writers also escape text that needs no escape, such as '1001.
_NUMBER_LIKE_PATTERN = re.compile(r"[.(]?\d[\d\s.,:/eE%+)-]*")


def escape_cell(text: str) -> str:
    """Return `text` with a leading apostrophe if a spreadsheet or `unescape_cell` alters it."""
    is_converted = _CONVERTED_PATTERN.fullmatch(text) and not _PRESERVED_PATTERN.fullmatch(text)
    return f"'{text}" if is_converted or _is_escaped(text) else text


def unescape_cell(text: str) -> str:
    """Return `text` stripped, and without the escape of `escape_cell` or of the form ="007"."""
    text = text.strip()
    if formula := re.fullmatch(r'="([^"]*)"', text):
        return formula[1]
    return text[1:] if _is_escaped(text) else text


def _is_escaped(text: str) -> bool:
    content = text.lstrip("'")
    return content != text and any(
        pattern.fullmatch(content) for pattern in (_CONVERTED_PATTERN, _NUMBER_LIKE_PATTERN)
    )
