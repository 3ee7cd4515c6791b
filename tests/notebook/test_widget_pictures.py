"""Heatmap tiles and histograms, against plain indexing."""

import itertools
import math
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tracemodel
from tracemodel.services import elements
from tracemodel.services.axes import Hints, hints_of, layout_of
from tracemodel.services.pictures import Grid, Span, Window, difference_tile, overview, tile
from tracemodel.services.protocol import RequestError

DTYPES = {"bool": np.int64}


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(elements, "CHUNK_ELEMENTS", 50)


def decoded(reply):
    """The planes, and the row and the column of each cell's element, with a first axis of maps."""
    result = reply.result
    shape = -1, result["height"], result["width"]
    *planes, down, across = reply.buffers
    found = [
        np.frombuffer(plane, DTYPES.get(kind, kind)).reshape(shape)
        for plane, kind in zip(planes, result["kinds"], strict=True)
    ]
    _, *cells = np.indices(found[0].shape)
    for cell, offsets, name in zip(cells, (down, across), ("rowBlock", "columnBlock"), strict=True):
        within = np.frombuffer(offsets, np.uint8 if result[name] <= 256 else np.float64)
        found.append(cell * result[name] + (within.reshape(shape).astype(int) if offsets else 0))
    return found


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere torch's OpenMP may be out of reach")
def test_drawing_takes_one_thread_and_changes_the_number_of_no_other():
    def numbers():
        with elements.single_threaded(), ThreadPoolExecutor(1) as pool:
            during = torch.get_num_threads(), pool.submit(torch.get_num_threads).result()
        return *during, torch.get_num_threads()

    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        # A subshell's thread may never have used torch.
        with ThreadPoolExecutor(1) as pool:
            assert numbers() == pool.submit(numbers).result() == (1, 3, 3)
    finally:
        torch.set_num_threads(before)


def cells_of(tensor, *window, **options):
    return [part[0] for part in decoded(tile(tensor, Window(*window, **options)))]


def rank(value):
    return (True, 0) if math.isnan(value) else (False, abs(value))


@pytest.mark.parametrize("layout", ["dense", "coo", "hybrid"])
@pytest.mark.parametrize("seed", range(12))
def test_each_cell_is_the_most_telling_element_of_its_block(seed, layout):
    random = np.random.default_rng(seed)
    dense = torch.randn(13, 3, 29).where(torch.rand(13, 3, 29) < 0.3, 0)
    for special in (torch.nan, torch.inf, -torch.inf):
        dense[torch.rand(dense.shape) < 0.01] = special
    tensor = {"dense": dense, "coo": dense.to_sparse(), "hybrid": dense.to_sparse(1)}[layout]
    axes = random.permutation(3)[:2].tolist()
    index = [int(random.integers(length)) for length in dense.shape]
    rows, columns = (
        Span(axis, int(random.integers(2)), dense.shape[axis], int(random.integers(1, 15)))
        for axis in axes
    )
    plane = dense.permute(*axes, 3 - sum(axes))[rows.start :, columns.start :, index[3 - sum(axes)]]

    values, from_rows, from_columns = cells_of(tensor, index, rows, columns)

    for row, column in itertools.product(*map(range, values.shape)):
        down, across = int(from_rows[row, column]), int(from_columns[row, column])
        assert (down // rows.block, across // columns.block) == (row, column)
        np.testing.assert_equal(values[row, column], plane[down, across].item())
        block = plane.split(rows.block)[row].split(columns.block, 1)[column]
        assert rank(values[row, column]) == max(map(rank, block.flatten().tolist()))


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor([1, 2**63 - 1, -(2**63)]),
        torch.tensor([1, 2**64 - 1], dtype=torch.uint64),
        torch.tensor([1, 65535], dtype=torch.uint16),
        torch.tensor([True, False]),
        torch.tensor([0.1, -3e38], dtype=torch.bfloat16),
        torch.tensor([1e-320, -1.7e308, 1.7e308], dtype=torch.float64),
        torch.tensor([0.5, 448]).to(torch.float8_e4m3fn),
        torch.tensor([1 + 2j, 0.1j]),
    ],
    ids=lambda tensor: str(tensor.dtype),
)
def test_values_arrive_exactly_and_are_all_counted(tensor):
    values, _, _ = cells_of(tensor, [0], Span(None, 0, 1, 9), Span(0, 0, len(tensor), 9))
    assert values[0].tolist() == tensor.tolist()
    assert sum(overview(tensor)["histogram"]["counts"]) == len(tensor)


@pytest.mark.parametrize(
    "name", ["bfloat16", "half", *(f"float8_e{n}" for n in ("4m3fn", "5m2", "4m3fnuz", "5m2fnuz"))]
)
@pytest.mark.parametrize("specials", [[], [math.nan, -math.nan, math.inf, -math.inf]], ids=len)
def test_narrow_floats_look_as_they_do_in_float32(name, specials):
    wide = torch.randn(302, 41) * 9
    wide.view(-1)[torch.randperm(wide.numel())[: len(specials)]] = torch.tensor(specials)
    narrow = wide.to(getattr(torch, name))[1:]
    wide = narrow.float()
    for hints in (Hints(), Hints(masks_infinity=True)):
        found, expected = (overview(tensor, hints)["histogram"] for tensor in (narrow, wide))
        assert found.pop("typical") == pytest.approx(expected.pop("typical"), rel=0.25)
        assert found == expected
    for axis in (0, 1):
        rows, columns = Span(axis, 0, wide.shape[axis], 1), Span(1 - axis, 0, 41, 2)
        values, down, across = cells_of(narrow, [0, 0], rows, columns)
        plane = wide.movedim(axis, 0)[:, :41]
        np.testing.assert_equal(values, plane[down, across].numpy())
        peaks = [block.abs().amax().item() for block in plane.split(columns.block, 1)]
        np.testing.assert_equal(abs(values[0]), peaks)


def test_a_huge_sparse_tensor_is_never_made_dense():
    size = 10**7
    tensor = torch.sparse_coo_tensor([[size - 1], [5]], [-2.0], (size, size), check_invariants=True)
    values, rows, columns = cells_of(tensor, [0, 0], Span(0, 0, size, 4), Span(1, 0, size, 4))
    assert (values[3, 0], rows[3, 0], columns[3, 0]) == (-2, size - 1, 5)
    counts = overview(tensor)["histogram"]["counts"]
    assert (counts[0], counts[-1]) == (1, size**2 - 1)


def test_the_histogram_matches_numpy_and_finds_the_first_nan_and_inf():
    tensor = torch.randn(4, 5, 30, dtype=torch.float64)
    tensor[2, 3, 4] = tensor[3, 0, 0] = torch.nan
    tensor[1, 0, 29] = -torch.inf
    found = overview(tensor)["histogram"]
    expected, _ = np.histogram(tensor[tensor.isfinite()].numpy(), len(found["counts"]))
    assert found["counts"] == expected.tolist()
    assert (found["nan"], found["firstNan"]) == (2, [2, 3, 4])
    assert (found["inf"], found["firstInf"]) == (1, [1, 0, 29])


def test_small_integers_get_a_bin_each():
    assert overview(torch.tensor([3, 3, 5, 9]))["histogram"]["counts"] == [2, 0, 1, 0, 0, 0, 1]


def test_a_window_outside_the_tensor_is_refused():
    with pytest.raises(RequestError, match="not within"):
        tile(torch.ones(2, 3), Window([0, 0], Span(0, 0, 2, 9), Span(1, 0, 4, 9)))


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        *((dtype, torch.finfo(dtype).min) for dtype in (torch.half, torch.bfloat16, torch.double)),
        (torch.float, torch.finfo(torch.float).min),
        (torch.float, -math.inf),
        (torch.float, -1e9),
    ],
)
def test_masked_scores_stay_out_of_the_scale_and_hide_no_real_one(dtype, fill):
    is_masked = torch.ones(2, 12, 12).triu(1).bool()
    scores = torch.randn(2, 12, 12).to(dtype).masked_fill(is_masked, fill)
    real = scores[~is_masked].double()
    found = overview(scores, Hints(masks_infinity=True))["histogram"]
    assert (found["low"], found["high"], found["inf"]) == (real.min(), real.max(), 0)
    assert (found["masked"], found["firstMasked"]) == (is_masked.sum(), [0, 0, 1])
    assert found["counts"] == np.histogram(real.numpy(), 48)[0].tolist()
    assert abs(found["largest"][0]["value"]) == real.abs().max()
    spans = Span(1, 0, 12, 3), Span(2, 0, 12, 3)
    values, _, _ = cells_of(scores, [0, 0, 0], *spans, floor=float(found["floor"]))
    assert ((values < -100) == np.triu(np.ones((3, 3), bool), 1)).all()


@pytest.mark.parametrize(
    "values", [[-10020.0, 3, 1], [-3.4e38, 3.4e38, 1], [-3.4e38, -2e38, 1], [-5e9, 0, 1]], ids=str
)
def test_an_outlier_or_an_explosion_is_no_mask(values):
    found = overview(torch.tensor(values))["histogram"]
    assert (found["masked"], found["floor"], sum(found["counts"])) == (0, None, 3)


@pytest.mark.parametrize("sparse", [False, True])
def test_the_largest_channels_are_listed_and_sorted_first(sparse):
    dense = torch.randn(2, 20, 6, 7)
    dense[1, 13, 2, 5], dense[1, 4, 0, 0] = -90, torch.nan
    tensor = dense.to_sparse() if sparse else dense
    listed = overview(tensor)["histogram"]["largest"]
    peaks = dense.nan_to_num().abs().amax((0, 2, 3)).topk(6)
    assert listed[0] == {"index": [1, 13, 2, 5], "value": -90}
    assert [element["index"][1] for element in listed] == peaks.indices.tolist()
    assert [abs(dense[tuple(element["index"])]) for element in listed] == peaks.values.tolist()

    spans = Span(2, 0, 6, 9), Span(3, 0, 7, 9)
    reply = tile(tensor, Window([1, 0, 0, 0], *spans, grid=Grid(1, 0, 5, sorted=True)))
    order = dense[1].nan_to_num(1e9).abs().amax((1, 2)).topk(5).indices
    assert reply.result["positions"] == order.tolist()
    np.testing.assert_equal(decoded(reply)[0], dense[1, order].numpy())


def test_the_three_colours_of_a_cell_come_from_one_pixel():
    image = torch.rand(3, 20, 30)
    image[2, 7, 11] = torch.nan
    *colours, rows, columns = cells_of(
        image, [0] * 3, Span(1, 0, 20, 5), Span(2, 0, 30, 5), colour=0
    )
    np.testing.assert_equal(np.stack(colours), image.numpy()[:, rows, columns])
    assert (rows[1, 1], columns[1, 1]) == (7, 11)


def test_the_three_maps_of_a_comparison_show_the_element_that_differs_most():
    reference = torch.rand(8, 8)
    reference[0, 0], reference[5, 6] = 50, 70
    candidate = reference.clone()
    candidate[1, 2] += 0.5
    tensors = candidate - reference, reference, candidate
    reply = difference_tile(*tensors, Window([0, 0], Span(0, 0, 8, 2), Span(1, 0, 8, 2)))
    *planes, rows, columns = (part[0] for part in decoded(reply))
    np.testing.assert_equal(np.stack(planes), torch.stack(tensors).numpy()[:, rows, columns])
    assert (rows.diagonal().tolist(), columns.diagonal().tolist()) == ([1, 5], [2, 6])


@pytest.mark.parametrize(
    ("shape", "hints", "expected"),
    [
        ((1, 17, 768), Hints(), (1, 2, None, 2, False)),
        ((3, 64, 768), Hints(), (1, 2, None, 2, False)),
        ((2, 512, 7, 7), Hints(), (2, 3, 1, 1, False)),
        ((2, 7, 7, 512), Hints(), (1, 2, 3, 3, False)),
        ((8, 2048, 1, 1), Hints(), (0, 1, None, 1, False)),
        ((8, 1, 28, 28), Hints(), (2, 3, 0, 0, False)),
        ((1, 3, 32, 32), Hints(), (2, 3, None, 1, True)),
        ((4, 3, 32, 32), Hints(), (2, 3, 0, 1, True)),
        ((30, 40, 3), Hints(), (0, 1, None, 2, True)),
        ((64, 3, 7, 7), Hints(spatial=2, is_weight=True), (2, 3, 0, 0, True)),
        ((1, 3, 32, 32), Hints(in_attention=True), (2, 3, 1, 1, False)),
        ((1, 12, 1, 18), Hints(in_attention=True), (1, 3, None, 1, False)),
    ],
    ids=str,
)
def test_the_opening_layout(shape, hints, expected):
    layout = layout_of(torch.zeros(()).expand(shape), hints)
    assert (layout.rows, layout.columns, layout.grid, layout.channel, layout.coloured) == expected


def test_the_linear_layer_of_gpt2_is_no_convolution():
    from transformers.pytorch_utils import Conv1D

    with tracemodel.trace() as run:
        torch.nn.Conv1d(5, 5, 1)(torch.ones(1, 5, 4))
        Conv1D(4, 4)(torch.ones(1, 5, 4))
    log = run._log
    inputs = (log.slots_of(call.id)[0] for call in run.calls)
    assert [hints_of(log, slot).names for slot in inputs] == [{1: "channel"}, {}]
