def table(titles, rows):
    """Without rows, it is an empty text."""
    lines = [titles, ["---"] * len(titles), *rows] if rows else []
    return "\n".join(
        "| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines
    )


def section(*paragraphs):
    return "\n\n".join(filter(None, paragraphs)) + "\n"
