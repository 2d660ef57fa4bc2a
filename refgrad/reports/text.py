"""Makes any text safe to show."""


def visible(text: str) -> str:
    """`text` with control characters spelt out: terminals obey them, and XML forbids them."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
