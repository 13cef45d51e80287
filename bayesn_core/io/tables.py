"""Tables with a row per observation."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bayesn_core.constants import GAMMA, ZERO_POINT
from bayesn_core.errors import InputError
from bayesn_core.io import columns
from bayesn_core.io.columns import (
    FALSE_CELLS,
    OBSERVATION_ALIASES,
    TRUE_CELLS,
    factorize_text,
    is_one_of,
    match_headings,
    normalise_heading,
    parse_numbers,
    parse_text,
)
from bayesn_core.io.exports import MICROJANSKY_ZP, NANOJANSKY_ZP, find_export
from bayesn_core.io.frames import read_frames
from bayesn_core.io.raw import (
    MAX_POINTS,
    MAX_POINTS_MESSAGE,
    READER_BLOCK,
    ROW_DEFAULTS,
    SHORT_BLOCK,
    RawSurvey,
    select_first_given,
    split_by_position,
)

AB_ZERO_POINTS = {"jy": 8.9, "mjy": 16.4, "ujy": MICROJANSKY_ZP, "njy": NANOJANSKY_ZP}
SPOOL_BYTES = 2**26  # of a table that stay in memory while its rows are grouped
FLUX_KEYS, MAGNITUDE_KEYS = ("flux", "flux_err"), ("mag", "mag_err")
# The cells that mark an upper limit, a non-detection and a negative flux.
QUALIFIER_WORDS = {"is_limit": TRUE_CELLS, "is_detection": FALSE_CELLS, "flux_sign": FALSE_CELLS}
MAGNITUDE_RANGE = (5, 40)  # of the values in a column that is named only after a band
OPTICAL_LETTERS = "ugriUBVRI"  # not z, which may be the redshift
# In a table with a column per band: how a value's heading and its error's heading are written.
BAND_HEADING = re.compile(r"(?i)(?:(mag|flux)[_ ])?(.+?)(?:[_ ]?(mag|flux))?")
ERROR_AFFIX = re.compile(r"(?i)[_ ]?(error|err|unc|sigma|sig)|^(e_?|d)(?=.)|_e$")


def read_table(source: Any, file: str) -> Iterator[RawSurvey]:
    """Yield a table's supernovae in order of their first rows. With no names, it holds `file`."""
    frames = _convert_frames(source, file)
    first_frames = list(islice(frames, 2))
    is_small = len(first_frames) == 1 and len(first_frames[0]) <= SHORT_BLOCK
    for frame in first_frames if is_small else _group_rows(chain(first_frames, frames)):
        raw = _group_by_supernova(frame)
        raw.header["file"][:] = file if len(raw) == 1 else ""
        yield raw


def _convert_frames(source: Any, file: str) -> Iterator[pa.Table]:
    schema = None
    for frame in filter(len, read_frames(source, OBSERVATION_ALIASES)):
        schema = schema or ObservationSchema(frame, file)
        yield schema.convert_frame(frame)


class ObservationSchema:
    """The meaning of a table's columns, decided from its first frame."""

    def __init__(self, frame: pa.Table, file: str) -> None:
        self.export = export = find_export(frame.column_names)
        self.band_columns = {} if export.name else _find_band_columns(frame)
        frame = self._stack_bands(frame)
        headings = [h for h in frame.column_names if not _is_row_identifier(frame, h)]
        matches = match_headings(headings, OBSERVATION_ALIASES | {"default_survey": ""})
        for key, aliases in export.aliases.items():
            preferred = (match_headings(headings, {alias: ""}) for alias in aliases.split())
            if found := next(filter(None, preferred), None):
                (matches[key],) = found.values()
        defaults = {"name": file.removesuffix(export.file_suffix), **export.defaults}
        self.constants = {key: value for key, value in defaults.items() if key not in matches}
        if matches.keys() >= set(FLUX_KEYS):
            self.constants |= _infer_zero_point(frame, matches)
        has_fluxes = {*FLUX_KEYS, "zp"} <= {*matches, *self.constants}
        has_magnitudes = matches.keys() >= set(MAGNITUDE_KEYS)
        self.uses_fluxes = has_fluxes or not (
            has_magnitudes or ("mag" in matches and "flux" not in matches)
        )
        self.uses_magnitudes = not self.uses_fluxes or (has_magnitudes and export.has_sparse_fluxes)
        for key in ("mjd", "band", *(FLUX_KEYS if self.uses_fluxes else MAGNITUDE_KEYS)):
            if key not in matches:
                listed = ", ".join(frame.column_names)[:150]
                raise InputError(f"it has no {key} column among {listed}: add or rename one.")
        unused = set(self.constants)
        unused.update(() if self.uses_fluxes else (*FLUX_KEYS, "zp"))
        unused.update(() if self.uses_magnitudes else MAGNITUDE_KEYS)
        self.matches = {key: heading for key, heading in matches.items() if key not in unused}

    def convert_frame(self, frame: pa.Table) -> pa.Table:
        """Return `frame` under our keys, with fluxes, and each row's reason for `rejection`."""
        frame = self._stack_bands(frame)
        is_limit = np.zeros(len(frame), bool)
        for heading in {self.matches[key] for key in ("flux", "mag") if key in self.matches}:
            if (
                pa.types.is_string(cell_type := frame[heading].type)
                or cell_type == pa.large_string()
            ):
                is_bound = pc.match_substring_regex(frame[heading], r"^\s*[<>≤≥]").fill_null(False)
                is_limit |= np.array(is_bound)
                cells = pc.if_else(is_bound, None, frame[heading])
                frame = frame.set_column(frame.column_names.index(heading), heading, cells)
        table = convert_columns(frame, self.matches, self.constants)
        is_marked = {
            key: is_one_of(table.pop(key), words) if key in table else np.zeros(len(frame), bool)
            for key, words in QUALIFIER_WORDS.items()
        }
        is_limit |= is_marked["is_limit"]
        if self.uses_magnitudes:
            is_limit |= is_marked["is_detection"]
            is_limit &= _fill_fluxes_from_magnitudes(table, is_negative=is_marked["flux_sign"])
        if self.export.bands:
            codes, labels = factorize_text(table["band"])
            replaced = [self.export.bands.get(label, label) for label in labels]
            table["band"] = pa.array(replaced).take(codes)
        rejection = pc.if_else(is_limit, "upper limits", pa.nulls(len(frame), pa.string()))
        for cut in self.export.cuts:
            for heading in match_headings(frame.column_names, {cut.column: ""}).values():
                reason = f"by the {self.export.name} cut {heading} {cut.operator} {cut.operand}"
                is_rejected = pa.array(cut.find_rejected(frame[heading]))
                rejection = pc.coalesce(rejection, pc.if_else(is_rejected, reason, None))
        table["problem"] = pc.if_else(pc.is_null(rejection), table["problem"], None)
        return pa.table(table | {"rejection": rejection})

    def _stack_bands(self, frame: pa.Table) -> pa.Table:
        """Convert a table with a column per band to one with a row per observation."""
        paired = [heading for pair in self.band_columns.values() for heading in pair]
        shared, parts = frame.drop_columns(paired), []
        for (band, quantity), (value, error) in self.band_columns.items():
            cells = columns.trim_cells(frame[value])
            part = shared.append_column("band", pa.repeat(band, len(frame)))
            part = part.append_column(quantity, cells)
            part = part.append_column(f"{quantity}_err", columns.trim_cells(frame[error]))
            parts.append(part.filter(~is_one_of(cells, columns.BLANK_CELLS)))
        return pa.concat_tables(parts) if parts else frame


def _find_band_columns(frame: pa.Table) -> dict[tuple[str, str], tuple[str, str]]:
    """Map (band, "mag" or "flux") to its value and error headings, if there is no band column."""
    if match_headings(frame.column_names, {"band": OBSERVATION_ALIASES["band"]}):
        return {}
    pairs: dict[str, dict[tuple[str, str], tuple[str, str]]] = {"mag": {}, "flux": {}}
    for error in frame.column_names:
        value = ERROR_AFFIX.sub("", error, count=1)
        if value == error or frame.column_names.count(value) != 1:
            continue
        prefix, band, suffix = BAND_HEADING.findall(value)[0]
        quantity = (prefix or suffix or "mag").lower()
        if not (prefix or suffix):
            numbers = pd.Series(parse_numbers(frame[value], "mag")[0])
            is_magnitude = numbers[(numbers > 0) & (numbers < 90)].between(*MAGNITUDE_RANGE)
            is_key = len(band) > 1 and match_headings([value], OBSERVATION_ALIASES)
            if is_key or is_magnitude.mean() < 0.9 or (band == "z" and is_magnitude.empty):
                continue
        pairs[quantity][band, quantity] = value, error
    paired = {value for bands in pairs.values() for value, _ in bands.values()}
    if paired and (unpaired := set(frame.column_names).intersection(OPTICAL_LETTERS) - paired):
        letter = min(unpaired)
        raise InputError(f"its column {letter} needs magnitudes, and errors in {letter}_err.")
    return pairs["mag"] or pairs["flux"]


def _is_row_identifier(frame: pa.Table, heading: str) -> bool:
    """Whether a column headed id or sn holds a row number or a signal-to-noise ratio."""
    if normalise_heading(heading) not in ("id", "sn") or frame.column_names.count(heading) > 1:
        return False
    cells = columns.trim_cells(frame[heading])
    is_ratio = pc.any(pc.match_substring_regex(cells, r"^-?\d+\.\d*[1-9]$")).as_py()
    return is_ratio or pc.count_distinct(cells).as_py() == len(cells) > 1


def _infer_zero_point(frame: pa.Table, matches: Mapping[str, str]) -> dict[str, Any]:
    """Return the constant columns that the flux's unit implies."""
    unit, error_unit = (_find_unit(frame.field(matches[key])) for key in FLUX_KEYS)
    if error_unit not in ("", unit):
        raise InputError("its flux and its error differ in unit: give both in the same.")
    constants: dict[str, Any] = {}
    if unit in AB_ZERO_POINTS:
        constants = {"zp": AB_ZERO_POINTS[unit], "zpsys": "ab"}
    elif unit == "fluxcal":
        # Beside FLUXCAL, a ZPT, or a zp that varies from row to row, is the image's.
        heading = normalise_heading(matches.get("zp", ""))
        values = set(parse_numbers(frame[matches["zp"]], "zp")[0]) if heading == "zp" else set()
        is_standard = len(values) == 1 or values == {ZERO_POINT, NANOJANSKY_ZP}
        constants = {} if heading == "zpfluxcal" or is_standard else {"zp": ZERO_POINT}
    if "zp" in matches and constants:
        constants["notes"] = f"column {matches['zp']} not used: the flux's unit sets the zero point"
    return constants


def _find_unit(field: pa.Field) -> str:
    unit = (field.metadata or {}).get(b"unit", b"").decode()
    if unit == "MJy" or unit.startswith(("erg", "W ", "mag")):
        raise InputError(f"its {field.name} is in {unit}: give it in Jy, mJy, uJy or nJy.")
    text = unit if normalise_heading(unit) in AB_ZERO_POINTS else field.name
    found = re.search("fluxcal|[mun]?jy$", normalise_heading(text))
    return found[0] if found else ""


def _fill_fluxes_from_magnitudes(table: dict[str, Any], is_negative: np.ndarray) -> np.ndarray:
    """Replace the magnitudes in `table` by fluxes where it has none, and return those rows."""
    mag, mag_err = (table.pop(key) for key in MAGNITUDE_KEYS)
    # 0, 99 and −9 denote a non-detection.
    flux = 10 ** (0.4 * (ZERO_POINT - np.where((mag > 0) & (mag < 50), mag, np.nan)))
    flux_err = GAMMA * flux * np.where(np.abs(mag_err) < 9, mag_err, np.nan)
    is_filled = np.isnan(table.get("flux", np.full(len(mag), np.nan)))
    converted = {"flux": np.where(is_negative, -flux, flux), "flux_err": flux_err, "zp": ZERO_POINT}
    for key, values in converted.items():
        table[key] = np.where(is_filled, values, table.get(key, np.nan))
    table["notes"] = pc.if_else(is_filled, "fluxes from magnitudes", "")
    return is_filled


def convert_columns(
    frame: pa.Table, matches: Mapping[str, str], constants: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the matched columns as numbers or text, `constants`, and each row's `problem`."""
    table = {key: pa.repeat(value, len(frame)) for key, value in constants.items()}
    problem = pa.nulls(len(frame), pa.string())
    for key, heading in matches.items():
        if key in (*columns.TEXT_KEYS, "default_survey"):
            table[key] = columns.trim_cells(frame[heading])
            continue
        table[key], messages = parse_numbers(frame[heading], key)
        if messages is not None:
            problem = pc.coalesce(problem, pa.array(messages, pa.string(), mask=messages == ""))
    for heading in frame.column_names:
        if heading.lower().startswith("true_"):
            table[heading] = parse_numbers(frame[heading], heading)[0]
    if "name" in matches and pa.types.is_floating(frame[matches["name"]].type):
        # pandas converts integers to floats when one is missing; Arrow rejects any fraction.
        if np.nanmax(np.array(frame[matches["name"]]), initial=0) > 2**53:
            raise InputError("its names are floating-point numbers that lost digits: use text.")
        table["name"] = columns.trim_cells(frame[matches["name"]].cast(pa.int64()))
    if pc.any(is_unnamed := pc.equal(table["name"], "")).as_py():
        row = ", ".join(str(cell[0].as_py() or "") for cell in frame.filter(is_unnamed).columns[:4])
        raise InputError(f"the row '{row}' has no name: fill it in on every row.")
    return table | {"problem": problem}


def _group_rows(frames: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Yield frames that each hold every row of up to `READER_BLOCK` names, in any input order."""
    name_indices: dict[str, int] = {}
    segments: dict[int, list[pa.Table | tuple[int, int]]] = defaultdict(list)
    row_count = byte_count = 0
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with SpooledTemporaryFile(max_size=1) as spool:  # a file is created only if one is needed

        def store_segment(segment: pa.Table) -> pa.Table | tuple[int, int]:
            """The segment itself if it may stay in memory, or its offset and length in `spool`."""
            if byte_count <= SPOOL_BYTES:
                return segment
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, segment.schema, options=options) as writer:
                writer.write(segment)
            return spool.tell(), spool.write(sink.getvalue())

        def load_segment(stored: pa.Table | tuple[int, int]) -> pa.Table:
            if isinstance(stored, pa.Table):
                return stored
            spool.seek(stored[0])
            return pa.ipc.open_stream(spool.read(stored[1])).read_all()

        for frame in frames:
            codes, names = factorize_text(frame["name"])
            indices = [name_indices.setdefault(name, len(name_indices)) for name in names.tolist()]
            row_count, byte_count = row_count + len(frame), byte_count + frame.nbytes
            if row_count > MAX_POINTS * max(len(name_indices), 10):
                raise InputError(MAX_POINTS_MESSAGE)
            # The first block is short, so that fitting starts early.
            blocks = (np.array(indices, int)[codes] + READER_BLOCK - SHORT_BLOCK) // READER_BLOCK
            order = np.argsort(blocks, kind="stable")
            frame = frame.take(order) if (np.diff(blocks) < 0).any() else frame
            for block, start, size in zip(
                *np.unique(blocks[order], return_index=True, return_counts=True), strict=True
            ):
                segments[block].append(store_segment(frame.slice(start, size)))
        if not name_indices:
            raise InputError("it has no rows.")
        name_indices.clear()
        for block in sorted(segments):
            yield pa.concat_tables(map(load_segment, segments.pop(block)))


def convert_to_numpy(frame: pa.Table, key: str) -> np.ndarray:
    """Return a column of `convert_columns`, with NaN for the placeholders in metadata."""
    if frame[key].type == pa.string():
        return parse_text(frame[key])
    values = frame[key].to_numpy()
    is_metadata = key not in ROW_DEFAULTS and not key.lower().startswith("true_")
    return columns.mask_placeholders(values) if is_metadata else values


def _merge_repeated_rows(frame: pa.Table) -> tuple[pa.Table, np.ndarray]:
    """Return one row of each run of equal rows, and the lengths of those runs."""
    is_start = np.arange(len(frame)) == 0
    for column in frame.columns:
        if column.type == pa.string():
            cells = column.fill_null("")
            is_start[1:] |= np.array(pc.not_equal(cells[1:], cells[:-1]), bool)
        else:
            is_start[1:] |= np.diff(column.to_numpy().view(np.int64)) != 0  # NaN equals NaN
    starts = np.flatnonzero(is_start)
    return frame.take(starts), np.diff(starts, append=len(frame))


def _group_by_supernova(frame: pa.Table) -> RawSurvey:
    row_keys = [key for key in frame.column_names if key in ROW_DEFAULTS]
    headers, run_lengths = _merge_repeated_rows(frame.drop_columns([*row_keys, "rejection"]))
    table = {key: convert_to_numpy(headers, key) for key in headers.column_names}
    run_group = factorize_text(headers["name"])[0]
    if "ra" in table and "dec" in table:
        run_group = split_by_position(run_group, table["ra"], table["dec"])
    group = np.repeat(run_group, run_lengths)
    order, counts = np.argsort(group, kind="stable"), np.bincount(group)
    rejection_codes, reasons = factorize_text(frame["rejection"])
    header, conflicts = {}, {}
    for key, column in table.items():
        header[key], conflicts[key] = select_first_given(column, run_group, len(counts))
    rows = {key: convert_to_numpy(frame, key) for key in row_keys}
    if "survey" in table and conflicts["survey"].any():
        # Each row's own survey determines what its letter denotes.
        is_letter = np.array(pc.equal(pc.utf8_length(frame["band"]), 1))
        survey = np.repeat(table["survey"], run_lengths)
        mask = conflicts["survey"][group] & is_letter & (survey != "")
        rows["band"][mask] = survey[mask] + "-" + rows["band"][mask]
    raw = RawSurvey.from_columns(header, {key: x[order] for key, x in rows.items()}, counts)
    for key in header:
        if key.lower().startswith("true_"):
            raw.header[key][conflicts[key]] = np.nan  # it describes observations
        elif key in OBSERVATION_ALIASES and key not in (*columns.OPTIONAL_KEYS, "survey"):
            message = f"Its rows differ in {key}: give one value, or names that differ too."
            raw.set_problem(conflicts[key], message)
    rejection_codes = rejection_codes[order]
    for code in np.flatnonzero(reasons != ""):
        raw.drop_rows(rejection_codes == code, reasons[code])
        rejection_codes = rejection_codes[rejection_codes != code]
    raw.set_problem(raw.counts == 0, "Every observation was dropped: see its notes.")
    raw.set_problem(raw.counts > MAX_POINTS, MAX_POINTS_MESSAGE)
    raw.drop_rows((raw.counts > MAX_POINTS)[raw.supernova_index])
    return raw
