"""The check's result, as data, text or a page."""

import copy
import html
import json
import math
import textwrap
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from sccnf.compiler.analysis.masks import Mask
from sccnf.diagnostics.page import render
from sccnf.errors import SccnfError
from sccnf.files.atomic import replacing

_WIDTH = 100


def report_format(path: str | Path) -> str:
    """`html` or `json`, as the file's suffix says, or an error."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".html", ".htm", ".json"):
        raise SccnfError(f"cannot write the report to {path}: name a .html or .json file")
    return "json" if suffix == ".json" else "html"


class Report:
    """What `sccnf check` found."""

    def __init__(self, found: Mapping[str, Any], mask: Mask | None) -> None:
        self._found, self._mask = _plain(found), mask

    @property
    def status(self) -> str:
        """`pass`, `warn`, `incomplete` or `fail`."""
        return self._found["verdict"]["status"]

    def as_dict(self) -> dict[str, Any]:
        """Plain values only. A figure that is undefined or infinite is ``None``."""
        return copy.deepcopy(self._found)

    def as_json(self) -> str:
        return json.dumps(self._found, allow_nan=False)

    def as_html(self) -> str:
        """A whole page, which needs no other file, network or script."""
        return self._page

    def save(self, path: str | Path) -> None:
        """As HTML or JSON, by the file's suffix."""
        text = self.as_json() + "\n" if report_format(path) == "json" else self.as_html()
        with replacing(path) as file:
            file.write(text.encode(errors="replace"))

    @cached_property
    def _page(self) -> str:
        return render(self._found, self._mask)

    def __repr__(self) -> str:
        verdict, divergences = self._found["verdict"], self._found["divergences"] or {}
        lines = [_wrapped(f"{self._found['model']['name']}: {verdict['headline']} {verdict['advice']}", ""), ""]
        for x in verdict["findings"]:
            advice = "" if x["advice"] in verdict["advice"] else x["advice"]
            lines.append(_wrapped(f"{x['title']} {x['detail']} {advice}", f"  {x['status']:<6} "))
        if known := [
            f"{name} {round(x['median'], 3):z.3g}" for name, x in divergences.items() if x["median"] is not None
        ]:
            lines += ["", f"median KL divergence in nats: {', '.join(known)}"]
        reasons = [x for x in self._found["left_out"].values() if all(x != y["detail"] for y in verdict["findings"])]
        return "\n".join([*lines, *(_wrapped(reason, "left out: ") for reason in reasons)])

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles apart from the notebook's.
        style = "width:100%;height:44rem;border:1px solid #8884;border-radius:8px;resize:vertical"
        return f'<iframe sandbox title="sccnf check" style="{style}" srcdoc="{html.escape(self.as_html())}"></iframe>'


def _wrapped(text: str, label: str) -> str:
    printable = "".join(x if x.isprintable() else " " for x in text)
    return textwrap.fill(
        printable, _WIDTH, initial_indent=label, subsequent_indent=" " * len(label), break_on_hyphens=False
    )


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, Mapping):
        return {key: _plain(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(x) for x in value]
    if isinstance(value, float):
        return float(f"{value:.12g}") if math.isfinite(value) else None
    return value
