"""A page's summary as Markdown, for pull requests."""

import re
from collections.abc import Sequence

from brittle.core.formatting import truncate_name
from brittle.report.blocks import Block, KeyValueList, MetricCards, Notice, Page, Table, Text
from brittle.report.renderers import flatten_blocks

# The first line. It tells brittle's file from a user's, and lets a CI job find its earlier comment.
MARKER = "<!-- brittle summary -->"
_MARKUP = re.compile(r"[\\`*_\[\]<>|~&$#]|^[-+=]|(?<=^\d)[.)](?= )")
# GitHub makes mentions, references, emoji and links of these even when they are escaped.
_AUTOMATIC_LINK = re.compile(r"[@#:](?=[\w/])|(?<=www)\.")
_WORD_JOINER = "&#8288;"
MAX_TEXT_LENGTH = 2000


def render_markdown(page: Page, leading_blocks: Sequence[Block] = ()) -> str:
    """Render the summary of `page` after `leading_blocks`. Text never becomes markup."""
    blocks = [*leading_blocks, Text(page.time_limit_warning or ""), Text(page.headline), *page.summary]
    heading = f"{MARKER}\n### brittle: {_escape(page.title)}"
    return "\n\n".join(filter(None, [heading, *map(_render_block, flatten_blocks(blocks))])) + "\n"


def _render_block(block: Block) -> str:
    match block:
        case Text(text):
            return _escape(text)
        case Notice(_, texts, heading):
            lines = [*[f"**{_escape(heading or '')}**"] * bool(heading), *map(_escape, texts)]
            return "\n>\n".join(f"> {line}" for line in lines)
        case MetricCards(metrics, breakdown):
            metrics = [*metrics, *(metric._replace(label=f"At {metric.label}") for metric in breakdown)]
            rows = [[metric.label, metric.value or "Unknown", metric.detail] for metric in metrics]
            return _render_block(Table(["Metric", "Value", ""], rows, text_columns=[2]))
        case KeyValueList(pairs):
            return "\n".join(f"- **{_escape(key)}:** {_escape(str(value))}" for key, value in pairs)
        case Table(headings, _, title, text_columns):
            rows = [list(headings), *([cell.text for cell in row] for row in block.cells)]
            # A column of bars has no text.
            columns = [index for index in range(len(headings)) if any(row[index] for row in rows)]
            cells = [[_escape(row[index]) for index in columns] for row in rows]
            cells.insert(1, ["---" if index in (0, *text_columns) else "--:" for index in columns])
            table = "\n".join(f"| {' | '.join(row)} |" for row in cells)
            return f"**{_escape(title)}**\n\n{table}" if title else table
    return ""


def _escape(text: str) -> str:
    escaped = _MARKUP.sub(r"\\\g<0>", truncate_name(text, MAX_TEXT_LENGTH).strip())
    return _AUTOMATIC_LINK.sub(rf"\g<0>{_WORD_JOINER}", escaped)
