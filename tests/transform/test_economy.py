"""Work that is left out changes no result. Each case says how much must remain, and runs against LiteRT."""

import numpy as np
import pytest
from support import assert_matches, check, const, model_of, random_inputs, weights
from support.flow import ints
from support.layers import SCHEMES, activations, bias_type, blanked, layer, window

import nnkiln
from nnkiln.export import export_model
from nnkiln.formats import serialize
from nnkiln.litert import Interpreter
from nnkiln.ops.builder import GraphBuilder
from nnkiln.ops.state import State
from nnkiln.runtime.costs import multiply_adds
from nnkiln.transform.economy import with_less_work
from nnkiln.transform.specialize import Specializer

QUANTISED_AND_NOT = ["float", "int8 per channel", "uint8", "int16x8"]
EVERY_OTHER = np.s_[::2]


class Net:
    """Each method takes tensors by number, and gives one."""

    def __init__(self, scheme="float", shape=(1, 6, 7, 8)):
        self.scheme, self.builder = scheme, GraphBuilder()
        self.x = self.builder.input(activations(SCHEMES[scheme].input, *shape, zero_point=self.zero))

    @property
    def zero(self):
        return {"int8 per channel": -7, "uint8": 120}.get(self.scheme, 0)

    def shape(self, x):
        return self.builder.tensors[x].shape

    def layer(self, name, x, shape, options, blank=(), bias=None):
        axis = 3 * (name == "DEPTHWISE_CONV_2D")
        _, w, b, y = layer(self.scheme, self.builder.tensors[x], shape, axis=axis, seed=x)
        for where in blank:
            w = blanked(w, where)
        operands = [w] if bias is False else [w, b if bias is None else b.with_value(np.full_like(b.value, bias))]
        options |= {"depth_multiplier": 1} if axis else bias_type(b)
        return self.builder.apply(name, x, *map(self.builder.add, operands), like=y, **options)

    def conv(self, x, channels, taps=1, dead=np.s_[:0], deaf=np.s_[:0], bias=None, **options):
        """The filters `dead` are zeros, and so are all weights for the inputs `deaf`."""
        shape = channels, taps, taps, self.shape(x)[3]
        return self.layer("CONV_2D", x, shape, window(**options), [dead, (..., deaf)], bias)

    def depthwise(self, x, dead=np.s_[:0], **options):
        return self.layer("DEPTHWISE_CONV_2D", x, (1, 3, 3, self.shape(x)[3]), window(**options), [(..., dead)])

    def dense(self, x, channels, dead=np.s_[:0], bias=None, activation="NONE"):
        options = {"keep_num_dims": True, "fused_activation_function": activation}
        return self.layer("FULLY_CONNECTED", x, (channels, self.shape(x)[-1]), options, [dead], bias)

    def op(self, name, *operands, **options):
        """A list is a constant."""
        numbers = (ints(self.builder, each) if isinstance(each, list) else each for each in operands)
        return self.builder.apply(name, *numbers, **options)

    def add(self, a, b):
        return self.op("ADD", a, b, pot_scale_int16=False)

    def pool(self, name, x, size=2):
        return self.op(name, x, filter_height=size, filter_width=size, **window(stride=(size, size), dilation=None))

    def slice(self, x, *index):
        whole = [each.indices(size) for each, size in zip((*index, *[slice(None)] * 4), self.shape(x), strict=False)]
        return self.op("STRIDED_SLICE", x, *map(list, zip(*whole, strict=True)))

    def model(self, *outputs):
        return model_of(self.builder.finish(*outputs))

    def layers(self, *outputs, multiple=1):
        """Those that are left, once the model has been checked."""
        model = self.model(*outputs)
        check(model)
        return [node for node in lighter(model, multiple) if multiply_adds(node)]

    def widths(self, *outputs, multiple=1):
        return [node.output.shape[-1] for node in self.layers(*outputs, multiple=multiple)]

    def pixels(self, *outputs):
        return [node.output.shape[1:-1] for node in self.layers(*outputs)]


def lighter(model, multiple):
    main = model.subgraphs[0]
    walk = Specializer(model).walk(0, [main.tensors[number] for number in main.inputs], State().layout)
    return with_less_work(walk.advance()[0], main.outputs, multiple)


@pytest.mark.parametrize("scheme", QUANTISED_AND_NOT)
def test_channels_that_nothing_reads_go_through_a_depthwise_layer_and_a_pool(scheme):
    net = Net(scheme)
    wide = net.pool("MAX_POOL_2D", net.depthwise(net.conv(net.x, 32, activation="RELU")))
    assert net.widths(net.conv(wide, 5, 3, deaf=EVERY_OTHER)) == [16, 16, 5]


@pytest.mark.parametrize("scheme", QUANTISED_AND_NOT)
@pytest.mark.parametrize("bias", [None, False])
def test_constant_channels_join_the_next_bias(scheme, bias):
    net = Net(scheme)
    x = net.depthwise(net.conv(net.x, 32, 3, dead=EVERY_OTHER), padding="VALID", activation="RELU6")
    x = net.op("MEAN", net.pool("AVERAGE_POOL_2D", net.op("LEAKY_RELU", x, alpha=0.25)), [1, 2], keep_dims=False)
    assert net.widths(net.dense(x, 5, bias=bias)) == [16, 16, 5]


@pytest.mark.parametrize("scheme", ["float", "int8 per channel"])
@pytest.mark.parametrize(("bias", "width"), [(3000, 32), (-3000, 16)])
def test_padding_keeps_a_constant_channel_unless_that_is_zero(scheme, bias, width):
    net = Net(scheme)
    x = net.conv(net.x, 32, dead=EVERY_OTHER, bias=bias if scheme != "float" else bias / 3000, activation="RELU")
    padded = net.op("PAD", x, [[0, 0], [1, 1], [1, 0], [0, 0]])
    outputs = net.conv(x, 3, 3), net.conv(padded, 3, 3, padding="VALID"), net.conv(net.depthwise(x), 3)
    assert net.widths(*outputs) == [width, 3, 3, width, 3]


@pytest.mark.parametrize("scheme", ["float", "int8 per channel"])
def test_a_sum_loses_only_the_channels_that_are_constant_on_both_sides(scheme):
    net = Net(scheme)
    total = net.add(net.conv(net.x, 48, dead=np.s_[:32]), net.conv(net.x, 48, dead=np.s_[16:]))
    total = net.op("MUL", total, net.builder.add(weights(net.builder.tensors[total].with_shape((48,)))))
    assert net.widths(net.conv(total, 3)) == [32, 32, 3]


def test_a_sum_with_an_input_keeps_all_its_channels():
    net = Net(shape=(1, 3, 3, 32))
    assert net.widths(net.conv(net.add(net.conv(net.x, 32), net.x), 3, deaf=EVERY_OTHER)) == [32, 3]


@pytest.mark.parametrize("scheme", ["float", "uint8"])
def test_channels_go_through_joins_splits_padding_and_flattening(scheme):
    net = Net(scheme, (1, 2, 3, 8))
    joined = net.op(
        "CONCATENATION", net.conv(net.x, 32, dead=EVERY_OTHER), net.conv(net.x, 48, dead=np.s_[:32]), axis=3
    )
    like = [net.builder.tensors[joined]] * 2
    left, right = net.builder.apply_many("SPLIT", [ints(net.builder, 3), joined], like, num_splits=2)
    flat = net.op("RESHAPE", net.op("PAD", right, [[0, 0], [0, 0], [0, 0], [3, 2]]), [1, -1])
    layers = net.layers(net.conv(left, 3), net.dense(flat, 4))
    assert [node.input(1).shape for node in layers] == [(16, 1, 1, 8), (16, 1, 1, 8), (3, 1, 1, 16), (4, 96)]


def test_a_slice_of_channels_drops_the_other_filters():
    net = Net("int8 per channel")
    x = net.depthwise(net.conv(net.x, 40))
    assert net.widths(net.slice(x, *np.s_[:, :, :, 5:21])) == [16, 16]


def test_a_channel_that_only_dead_filters_read_is_dead_too():
    net = Net("int8 per channel")
    x = net.layer("CONV_2D", net.conv(net.x, 32), (32, 1, 1, 32), window(), [np.s_[:16, :, :, 16:]])
    assert net.widths(net.conv(x, 3, deaf=np.s_[16:])) == [16, 16, 3]


def test_layers_keep_whole_vectors_and_at_least_one_channel():
    net = Net("int8 per channel")
    y = net.conv(net.conv(net.conv(net.x, 40, dead=np.s_[17:]), 40, dead=np.s_[:]), 3)
    assert [n.output.shape[3] for n in lighter(net.model(y), 1) if multiply_adds(n)] == [1, 1, 3]
    assert net.widths(y, multiple=16) == [16, 16, 3]


@pytest.mark.parametrize("reader", ["SOFTMAX", "L2_NORMALIZATION", "an output", "a hybrid layer", "a grouped layer"])
def test_whatever_needs_all_channels_keeps_them(reader):
    net = Net()
    x = net.conv(net.x, 32, dead=EVERY_OTHER)
    outputs = [net.conv(x, 3)]
    if reader == "a hybrid layer":
        net.scheme = "hybrid"
        outputs.append(net.dense(x, 3))
    elif reader == "a grouped layer":
        outputs.append(net.layer("CONV_2D", x, (4, 1, 1, 16), window()))
    else:
        outputs.append(x if reader == "an output" else net.op(reader, x))
    assert next(filter(multiply_adds, lighter(net.model(*outputs), 1))).output.shape[3] == 32


def test_a_bias_that_would_overflow_takes_no_constant():
    net = Net("int8 per channel")
    x = net.conv(net.x, 32, dead=EVERY_OTHER, bias=3000)
    model = net.model(net.conv(x, 3, bias=2**31 - 9))
    assert lighter(model, 1)[0].output.shape[3] == 32


def test_a_product_with_a_zero_channel_still_gives_nan_for_infinity():
    net = Net(shape=(1, 1, 1, 32))
    other = net.builder.input(net.builder.tensors[net.x])
    y = net.conv(net.op("MUL", net.conv(net.x, 32, dead=EVERY_OTHER, bias=0), other), 3)
    x = np.ones((1, 1, 1, 32), np.float32)
    assert np.isnan(check(net.model(y), [x, np.where(np.arange(32) == 2, np.inf, x)])[0]).all()


def test_a_channel_that_is_always_infinite_stays():
    net = Net()
    model = net.model(net.conv(net.conv(net.x, 32, dead=EVERY_OTHER, bias=np.inf, activation="RELU"), 3))
    assert lighter(model, 1)[0].output.shape[3] == 32


def test_nan_reaches_only_the_pixels_whose_windows_hold_it():
    net = Net()
    model = net.model(net.conv(net.conv(net.x, 32, dead=EVERY_OTHER, activation="RELU"), 3))
    (x,) = random_inputs(model, np.random.default_rng(0))
    x[0, 2, 3, 1] = np.nan
    assert np.isnan(check(model, [x])[0]).sum() == 3


@pytest.mark.parametrize(
    ("filters", "readers", "bias", "width"),
    [
        (1e-30, 1e-30, None, 16),
        (1, 1e-30, None, 32),
        (1e30, 1e-30, None, 32),
        (1e-30, 1e30, None, 32),
        (1e-30, 1e-30, 0, 32),
    ],
)
def test_a_faint_channel_goes_only_if_no_finite_input_could_show_it(filters, readers, bias, width):
    net = Net()
    y = net.conv(net.pool("MAX_POOL_2D", net.depthwise(net.conv(net.x, 32, activation="RELU"))), 3, bias=bias)
    for operator, where, factor in zip(
        net.builder.operators[::3], (EVERY_OTHER, np.s_[..., ::2]), (filters, readers), strict=True
    ):
        w = net.builder.tensors[operator.inputs[1]]
        values = w.value.copy()
        values[where] *= factor
        net.builder.tensors[operator.inputs[1]] = w.with_value(values)
    assert net.widths(y) == [width, width, 3]


def test_two_layers_may_share_their_weights():
    net = Net(shape=(1, 3, 3, 32))
    first = net.conv(net.x, 32, dead=EVERY_OTHER, activation="RELU")
    second = net.builder.apply("CONV_2D", first, *net.builder.operators[0].inputs[1:], **window())
    assert net.widths(second) == [16, 32]


def test_preserved_tensors_are_whole_and_a_profile_counts_what_is_done():
    net = Net("int8 per channel")
    inner = net.conv(net.x, 32, dead=EVERY_OTHER)
    model = net.model(net.conv(inner, 16))
    (x,) = random_inputs(model, np.random.default_rng(0))
    interpreter = Interpreter(model_content=serialize(model), experimental_preserve_all_tensors=True)
    interpreter.allocate_tensors()
    interpreter.set_tensor(net.x, x)
    interpreter.invoke()
    assert_matches(interpreter.get_tensor(inner), nnkiln.compile(net.model(inner), "reference").run(x)[0])
    assert sum(row.multiply_adds for row in nnkiln.compile(model).profile(x, runs=1).rows) == 42 * 16 * (8 + 16)


def test_an_export_leaves_dead_weights_out_of_flash():
    def flash(dead):
        net = Net("int8 per channel", (1, 2, 2, 64))
        return export_model(net.model(net.conv(net.conv(net.x, 64, dead=dead), 64)), "c").firmware.flash_bytes

    assert flash(np.s_[:0]) - flash(np.s_[12:]) >= 2 * 52 * 64


@pytest.mark.parametrize("scheme", ["float", "int8 per channel"])
@pytest.mark.parametrize(
    ("index", "pixels"),
    [
        (np.s_[:, :2, 9:], [(5, 5), (4, 4), (2, 2)]),
        (np.s_[:, 4:5, 1::4], [(5, 21), (3, 19), (1, 3)]),
        (np.s_[:, 1:], [(17, 21), (17, 21), (9, 11)]),
        (np.s_[:, ::-1, :], [(17, 21), (17, 21), (9, 11)]),
    ],
)
def test_convolutions_compute_only_what_a_slice_keeps(scheme, index, pixels):
    net = Net(scheme, (1, 17, 21, 4))
    x = net.conv(net.depthwise(net.conv(net.x, 8, 3, activation="RELU")), 5, 3, stride=(2, 2))
    y = (
        net.op("STRIDED_SLICE", x, [0, -1, 0, 0], [0] * 4, [1, -1, 1, 1], end_mask=15)
        if index[1].step
        else net.slice(x, *index)
    )
    assert net.pixels(y) == pixels


@pytest.mark.parametrize("scheme", ["float", "uint8"])
def test_a_stride_spares_the_pixels_that_it_skips(scheme):
    net = Net(scheme)
    x = net.add(net.conv(net.x, 8, 3), net.x)
    assert net.pixels(net.conv(x, 5, stride=(2, 3))) == [(3, 3), (3, 3)]


def test_a_last_layer_runs_for_just_the_tokens_that_are_taken():
    net = Net(shape=(2, 9, 16))
    centred = net.op("SUB", net.x, net.op("MEAN", net.x, [2], keep_dims=True))
    x = net.add(net.dense(net.op("GELU", net.dense(centred, 32)), 16), net.x)
    x = net.op(
        "SOFTMAX", net.add(x, net.builder.add(const(np.arange(144, dtype=np.float32).reshape(9, 16) / 50))), beta=1.0
    )
    last = net.op("STRIDED_SLICE", x, [0, 8], [2, 9], [1, 1], shrink_axis_mask=2)
    assert net.pixels(last, net.op("SLICE", x, [0, 2, 0], [2, 1, 16])) == [(2,), (2,)]


@pytest.mark.parametrize("case", ["an output", "a mean over pixels", "a hybrid layer"])
def test_whatever_needs_all_pixels_keeps_them(case):
    net = Net()
    x = net.conv(net.x, 8, activation="RELU")
    net.scheme = "hybrid" if case == "a hybrid layer" else "float"
    y = net.conv(net.add(x, net.op("MEAN", x, [1], keep_dims=True)) if case == "a mean over pixels" else x, 4)
    model = net.model(net.slice(y, *np.s_[:, :1]), *[x] * (case == "an output"))
    assert next(filter(multiply_adds, lighter(model, 1))).output.shape == (1, 6, 7, 8)


def test_linear_layers_merge_where_that_is_less_work():
    net = Net()
    y = net.conv(net.dense(net.conv(net.x, 40, 3, stride=(2, 1)), 30), 5, activation="RELU")
    (merged,) = net.layers(y)
    assert merged.input(1).shape == (5, 3, 3, 8)
    (x,) = random_inputs(net.model(y), np.random.default_rng(0))
    rows = nnkiln.compile(net.model(y)).profile(x, runs=1).rows
    assert {op.number for row in rows for op in row.operators} == {0, 1, 2}


@pytest.mark.parametrize("case", ["a bottleneck", "an activation", "another reader", "a window", "int8", "cancelling"])
def test_layers_that_must_not_merge(case):
    net = Net("int8 per channel" if case == "int8" else "float")
    middle = net.conv(
        net.x, 2 if case == "a bottleneck" else 40, activation="RELU" if case == "an activation" else "NONE"
    )
    y = net.conv(middle, 8, 3 if case == "a window" else 1)
    if case == "cancelling":
        for operator, values in zip(net.builder.operators, (np.ones(8), np.resize([1, -1], 40)), strict=True):
            w = net.builder.tensors[operator.inputs[1]]
            net.builder.tensors[operator.inputs[1]] = w.with_value(np.broadcast_to(values, w.shape).astype(np.float32))
    outputs = [y, net.op("NEG", middle)] if case == "another reader" else [y]
    assert len(list(filter(multiply_adds, lighter(net.model(*outputs), 1)))) == 2


@pytest.mark.parametrize("name", ["MEAN", "AVERAGE_POOL_2D", "MAX_POOL_2D"])
def test_an_average_comes_before_a_pointwise_layer(name):
    net = Net()
    x = net.conv(net.x, 12)
    y = net.op(name, x, [1, 2], keep_dims=True) if name == "MEAN" else net.pool(name, x, 4)
    assert net.pixels(y) == [{"MEAN": (1, 1), "AVERAGE_POOL_2D": (2, 2), "MAX_POOL_2D": (6, 7)}[name]]


@pytest.mark.parametrize("name", ["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"])
@pytest.mark.parametrize(("size", "pixels"), [([13, 14], (6, 7)), ([3, 4], (3, 4))])
def test_channels_are_mixed_where_the_image_is_smaller(name, size, pixels):
    net = Net()
    assert net.pixels(net.conv(net.op(name, net.x, size), 6, activation="RELU6")) == [pixels]


@pytest.mark.parametrize("branches", [1, 2])
def test_a_pixel_that_is_spread_over_an_image_is_mixed_once(branches):
    net = Net(shape=(2, 6, 7, 8))
    spread = net.op("RESIZE_BILINEAR", net.op("MEAN", net.x, [1, 2], keep_dims=True), [6, 7], align_corners=True)
    joined = net.op("CONCATENATION", net.x, spread, *[net.op("NEG", net.x)] * (branches - 1), axis=3)
    layers = net.layers(net.conv(joined, 5, activation="RELU"))
    assert [node.input(0).shape for node in layers] == [(2, 1, 1, 8), (2, 6, 7, 8 * branches)]


def test_a_general_program_loses_its_dead_channels_too():
    net = Net("int8 per channel")
    model = net.model(net.conv(net.depthwise(net.conv(net.x, 32, dead=EVERY_OTHER), padding="VALID"), 16))
    x = np.random.default_rng(0).integers(-128, 128, (2, 9, 12, 8), np.int8)
    network = nnkiln.compile(model)
    assert_matches(network.run(x)[0], nnkiln.compile(model, "reference").run(x)[0])
    assert sum(row.multiply_adds for row in network.profile(x, runs=1).rows) < 2 * 9 * 12 * 16 * (8 + 9 + 16)
