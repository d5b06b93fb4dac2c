"""These are the tiles of the GEMV, whose lanes, chunks and teams gemv.py explains."""

from snugllm.kernels.codecs.matrix import Matrix
from snugllm.kernels.launch import Choices, Tile, doublings, power_of_two
from snugllm.spec.sizes import ceil_div, round_up

_WARP = 32
_MOST_WARPS = 16
_USUAL_WARPS = 8
_MANY_ROWS = 4096
_SHORT_ROW = 2048
_HELD_BYTES = 256  # of weights in one thread's registers
_COSTLY_BYTES = 32  # that a chunk counts as, if decoding it takes many registers


def gemv_tiles(matrix: Matrix, *, rows_per_output: int = 1, matrices: int = 1) -> list[Tile]:
    """Return the tile with which a program computes BLOCK_N outputs, in pieces of BLOCK_K columns.

    An output takes `rows_per_output` rows of each of some `matrices`.
    """
    codec = matrix.layout.codec
    # A read of scales fetches 32 bytes of neighbouring rows. Teams share it, where one alone would use little of it.
    has_byte_scales = codec.decode_word is not None and matrix.scales is not None and matrix.scales.itemsize == 1
    teams = 2 if has_byte_scales or (codec.decode_word and rows_per_output > 1) else 1
    rows = 8 if codec.decode_word else 4  # of a lane. The inputs of words take longer to prepare.
    least_warps = _USUAL_WARPS if matrices > 1 else 1  # of a team
    if matrices > 1 and has_byte_scales:
        rows = 4
        least_warps = 2
    lanes, rows = _team(matrix, rows=rows, least_rows=rows_per_output, least_warps=least_warps, matrices=matrices)

    team_threads = lanes * matrices
    most_teams = _WARP * _MOST_WARPS // team_threads
    teams = max(ceil_div(_WARP, team_threads), min(teams, most_teams))
    if matrix.layout.group < codec.chunk:  # A chunk reads two scales, so sharing them counts twice.
        is_light = codec.decodes_cheaply and matrix.layout.columns <= _SHORT_ROW  # on registers
        is_large = matrices > 1 or rows_per_output > 1 or matrix.layout.rows >= _MANY_ROWS
        if is_light and is_large:
            teams = most_teams
            rows = rows if rows_per_output > 1 else rows // 2
        elif matrices == 1 and rows == 8 and 2 * teams * team_threads <= _WARP * _USUAL_WARPS:
            teams *= 2
            rows //= 2
    warps = teams * team_threads // _WARP
    return [{"BLOCK_N": teams * rows // rows_per_output, "BLOCK_K": lanes * codec.chunk, "num_warps": warps}]


def _team(matrix: Matrix, *, rows: int, least_rows: int, least_warps: int, matrices: int) -> tuple[int, int]:
    """Return a team's lanes for each matrix, and how many of these rows their registers then hold."""
    layout = matrix.layout
    codec = layout.codec
    chunks = ceil_div(layout.columns, codec.chunk)  # in a row
    chunk_bytes = round(codec.chunk * matrix.values.itemsize / codec.weights_per_element)
    if not codec.decodes_cheaply:
        chunk_bytes = _COSTLY_BYTES
    held_chunks = _HELD_BYTES // chunk_bytes
    if matrices == 1 and (layout.rows < _MANY_ROWS or codec.decode_word):  # More threads must make up the work.
        held_chunks //= 2

    lanes = power_of_two(ceil_div(chunks * rows, held_chunks), least=ceil_div(_WARP * least_warps, matrices))
    lanes = min(lanes, power_of_two(chunks), _WARP * _MOST_WARPS // matrices)
    padding = 6 / 5 if codec.decode_word else 9 / 8  # Many pieces would leave a lane too few rows for its inputs.
    longest = chunks * (4 / 3 if matrices > 1 else padding)  # that whole pieces may pad a row to
    while lanes * matrices > _WARP and round_up(chunks, lanes) > longest:
        lanes //= 2
    while rows > least_rows and rows * ceil_div(chunks, lanes) * chunk_bytes > _HELD_BYTES * 3 / 2:
        rows //= 2
    return lanes, rows


def gemv_choices(matrix: Matrix) -> Choices:
    whole_row = power_of_two(matrix.layout.columns, least=matrix.layout.codec.chunk)
    pieces = doublings(min(256, whole_row), whole_row)
    return {"BLOCK_N": doublings(1, 64), "BLOCK_K": pieces, "num_warps": doublings(1, _MOST_WARPS)}
