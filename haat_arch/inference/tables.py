"""A paper's table, as Markdown, CSV or LaTeX. Names stay text in each."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .evaluate import BICUBIC, Result
from .info import Cost
from .report import lead_over, printable, quoted, source_of
from .scoring import mean

METRICS = {"psnr": ("PSNR", 2), "ssim": ("SSIM", 4)}  # title and decimals
PLACES = {1: "best", 2: "second"}
LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # at the start of a row, these two would belong to the \\ before
    "*": "{*}",
    "-": "{-}",
}


class Cell(NamedTuple):
    text: str
    place: int = 0  # 1 for the best of its column, 2 for the second best


class Table(NamedTuple):
    caption: str
    titles: list[str]
    rows: list[list[Cell]]


def as_table(results: Sequence[Result], costs: Mapping[str, Cost], form: str) -> str:
    tables = [_scores(results, costs)]
    if results[0].rivals:
        tables.append(_leads(results))
    if form == "csv":
        return _csv(tables[0], results)
    return "\n\n".join(map(_markdown if form == "markdown" else _latex, tables))


def _scores(results: Sequence[Result], costs: Mapping[str, Cost]) -> Table:
    first = results[0]
    labels = list(dict.fromkeys([BICUBIC, *first.rivals, first.model]))
    names = list(dict.fromkeys(name for result in results for name in quoted(result)))
    titles = ["Model", "Parameters (M)", "MACs (G)"]
    rows = [[Cell(label), *_cost_cells(costs.get(label))] for label in labels]
    quoted_rows = [[Cell(f"{name} (quoted)"), *_cost_cells(None)] for name in names]
    for result in results:
        means, published = [mean(result.scores[label]) for label in labels], quoted(result)
        for index, (metric, (title, decimals)) in enumerate(METRICS.items()):
            titles.append(f"{result.dataset} {title}")
            values = [round(each[f"{metric}_{result.protocol}"], decimals) for each in means]
            ranking = sorted(set(values), reverse=True)  # as printed, so that ties look like ties
            for row, value in zip(rows, values, strict=True):
                place = ranking.index(value) + 1
                row.append(Cell(f"{value:.{decimals}f}", place if place in PLACES else 0))
            for row, name in zip(quoted_rows, names, strict=True):
                row.append(Cell(f"{published[name][index]:.{decimals}f}" if published else ""))

    channels = {"y": f"Y, border {first.scale}", "rgb": f"all channels, border {2 * first.scale}"}
    protocols = " or ".join(dict.fromkeys(channels[result.protocol] for result in results))
    caption = f"x{first.scale}; PSNR in dB and SSIM on {protocols}. MACs are for a 1280x720 output."
    caption += " The best and the second best of the measured rows are marked."
    if names:
        caption += " Quoted rows are from Table 1 of the HAAT paper."
    caption += "".join(f" {result.dataset}: {source_of(result)}." for result in results)
    return Table(caption, titles, rows + quoted_rows)


def _cost_cells(cost: Cost | None) -> list[Cell]:
    if cost is None:
        return [Cell(""), Cell("")]
    return [Cell(f"{cost.parameters / 1e6:.2f}"), Cell(f"{cost.macs / 1e9:.1f}")]


def _leads(results: Sequence[Result]) -> Table:
    rows = []
    for rival in results[0].rivals:
        for result in results:
            lead = lead_over(result, rival)
            texts = [rival, result.dataset, f"{lead.mean:+.3f}"]
            texts += f"{lead.low:+.3f} to {lead.high:+.3f}", f"{lead.won:.0%}"
            rows.append([Cell(text) for text in texts])
    caption = (
        f"The lead of {results[0].model} in PSNR: the mean for an image, its paired bootstrap "
    )
    caption += "interval, and the share of images won."
    return Table(caption, ["Rival", "Set", "Lead (dB)", "95% interval", "Won"], rows)


def _markdown(table: Table) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|~$&])", r"\\\1", printable(text))

    def shown(cell: Cell) -> str:
        stars = {1: "**", 2: "*"}.get(cell.place, "")
        return stars + escaped(cell.text) + stars

    lines = [[escaped(title) for title in table.titles]]
    lines.append(["---"] + ["---:"] * (len(table.titles) - 1))
    lines += [[shown(cell) for cell in row] for row in table.rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + "\n" + escaped(table.caption)


def _latex(table: Table) -> str:
    def escaped(text: str) -> str:
        # pdfLaTeX stops at letters beyond Latin-1.
        return "".join(LATEX.get(c, c if c.isascii() or _is_accented(c) else "?") for c in text)

    def shown(cell: Cell) -> str:
        command = {1: r"\textbf", 2: r"\underline"}.get(cell.place)
        text = escaped(printable(cell.text))
        return f"{command}{{{text}}}" if command else text

    rows = [[Cell(title) for title in table.titles], *table.rows]
    head, *body = (" & ".join(map(shown, row)) + r" \\" for row in rows)
    columns = "l" + "r" * (len(table.titles) - 1)
    lines = [r"\begin{table*}", r"\centering", rf"\caption{{{shown(Cell(table.caption))}}}"]
    lines += [rf"\begin{{tabular}}{{{columns}}}", r"\hline", head, r"\hline", *body, r"\hline"]
    return "\n".join([*lines, r"\end{tabular}", r"\end{table*}"])


def _is_accented(letter: str) -> bool:
    return "À" <= letter <= "ÿ" and letter not in "ÐðÞþ"


def _csv(table: Table, results: Sequence[Result]) -> str:
    """One row a model. Places and leads get columns of their own, so that figures stay numbers."""

    def text(name: str) -> str:  # a spreadsheet would take these for formulas
        return re.sub(r"^(?=\s*[=+\-@])", "'", printable(name))

    titles = table.titles + [f"{title} place" for title in table.titles[3:]]
    for result in results:
        extras = "LR", "peak", "lead", "lead low", "lead high", "won"
        titles += [f"{result.dataset} {extra}" for extra in extras]
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(map(text, titles))
    for name, *cells in table.rows:
        line = [text(name.text), *(cell.text for cell in cells)]
        line += [PLACES.get(cell.place, "") for cell in cells[2:]]
        for result in results:
            line += (
                [text(result.lr), f"{result.peak:g}"] if name.text in result.scores else ["", ""]
            )
            is_rival = name.text in result.rivals
            line += [f"{x:.4f}" for x in lead_over(result, name.text)] if is_rival else [""] * 4
        writer.writerow(line)
    return output.getvalue().rstrip("\n")
