"""Descriptions of calls and configs, for people to read."""

from collections.abc import Mapping
from typing import Any

from autosparse.formats import FORMATS
from autosparse.knobs import Config

BASELINES = {  # what a winner is compared with, by its name in the log
    "predicted": "the predicted kernel",
    "default": "the default",
    "scipy": "SciPy",
    "cusparse": "cuSPARSE",
}


def call_name(op: str, params: Mapping[str, Any], width: int | None, dtype: str) -> str:
    """Return a call's operator, parameters, width and dtype as one phrase.

    >>> call_name("gspmm", {"reduce": "max"}, None, "float32")
    'gspmm(reduce=max) any width float32'
    """
    settings = ", ".join(value if name == "formula" else f"{name}={value}" for name, value in params.items())
    words = [f"{op}({settings})" if settings else op]
    if width is None:
        words.append("any width")
    elif width != 1:
        words.append(f"width {width}")
    return " ".join([*words, dtype])


def describe(config: Config) -> str:
    """Describe a config's format and the notable parts of its schedule.

    >>> describe(Config(format="bsr", block_rows=4, block_cols=2, tile=32, unroll=1, threads=2))
    'BSR with 4x2 blocks, tiles of 32 features, 2 threads'
    """
    get = config.get
    phrases = {
        str(FORMATS[config.format].of(config)): True,
        f"{get('accumulator')} accumulator": get("accumulator"),
        "B's columns as bitmaps": get("compress"),
        f"B's rows in blocks of {get('block_width')}": get("block_width", 1) > 1,
        "rows in turn": get("schedule") == "serial",
        "rows by levels": get("schedule") == "levels" and not get("level_rows"),
        f"by levels within {get('level_rows')} rows": get("level_rows"),
        "rows sorted by length": get("order") == "length",
        "rows ordered by shared columns": get("order") == "neighbours",
        "rows ordered by community": get("order") == "communities",
        f"{'packed ' if get('pack') else ''}column panels of {get('panel_kib')} KiB": get("panel_kib"),
        "dense operand packed": get("pack") and not get("panel_kib"),
        f"tiles of {get('tile')} features": get("tile"),
        f"unrolled {get('unroll')}x": get("unroll", 1) > 1,
        "16-bit indices": get("index_bits") == 16,
        "one value for all entries": get("coding") == "equal",
        f"values coded as {get('coding')}": get("coding", "plain") not in ("plain", "equal", "scaled"),
        "a scale for each row or column": get("coding") == "scaled",
        "prefetching": get("prefetch") or get("prefetch_matrix"),
        "streaming stores": get("stream"),
        "long rows shared": get("split") == "entries",
        "1 thread" if get("threads") == 1 else f"{get('threads')} threads": get("threads"),
        f"groups of {get('feature_lanes')} feature by {get('entry_lanes')} entry lanes": get("warps"),
        f"{get('load_bits')}-bit loads": get("load_bits", 0) > 32,
        "indices in shared memory": get("stage"),
        f"{get('partitions')} column partitions": get("partitions", 1) > 1,
        f"rows cut at {get('longest')}": get("longest"),
        "merged by a second launch": get("merge") == "launch",
        "one feature tile at a time": get("tile_major"),
    }
    return ", ".join(phrase for phrase, applies in phrases.items() if applies)
