import numpy as np
import pytest
from support.mil_programs import FIRST_LINE, HEADER, TENSOR, every_op, program

from ane_train import Error, mil
from ane_train.mil.printer import to_text

FOREIGN = """// Written by another tool.
program(1.3)
[buildInfo = dict<string, string>({{"url", "https://example.org/a]"}, {"b", ""}})]
{
  func main<ios18>(tensor<fp16,[1,4,1,64]>x) [Note = tuple<tuple<string, list<int32, ?>>>((("a", [1])))] {
    tensor<int32,[4]> begin=const()[val=tensor<int32,[4]>([0,0,0,-32]),name=string("op_1")];
    /* a comment; over
       two lines */
    tensor<fp16,[1,4,1,32]> s=slice_by_size(size=tensor<int32,[4]>([1,-1,1,32]),x=x,begin=begin);
    tensor<fp16, [1, 2, 1, 32]> a, tensor<fp16, [1, 2, 1, 32]> b = split(
        x = s, num_splits = int32(2), axis = int32(-3)
    )[name = string("halves")];  // "unbalanced
    tensor<fp16,[1,2,1,32]> m = sub(y = b, x = fp16(1e-1))[name = string("m")];
    tensor<fp16,[1,2,1,32]> r = rsqrt(x = m, epsilon = fp32(0x1.8p-20))[name = string("r")];
    tensor<fp16,[1,6,1,32]> y = concat(values = (r, a, r), interleave = bool(false), axis = int32(1));
  } -> (y, b);
}"""


def main(text):
    return mil.parse(text).functions["main"]


@pytest.mark.parametrize("text", [FOREIGN, FOREIGN.replace("\n", "\r\n"), "\ufeff" + FOREIGN])
def test_text_as_other_tools_write_it(text):
    function = main(text)
    tenth = function.ops[2].inputs[0]
    assert [(op.kind, op.inputs, op.params, op.outputs, op.line) for op in function.ops] == [
        ("slice_by_size", ("x",), {"begin": (0, 0, 0, 32), "size": (1, 4, 1, 32)}, ("s",), 9),
        ("split", ("s",), {"axis": 1, "num_splits": 2}, ("a", "b"), 10),
        ("sub", (tenth, "b"), {}, ("m",), 13),
        ("rsqrt", ("m",), {"epsilon": 1.5 * 2.0**-20}, ("r",), 14),
        ("concat", ("r", "a", "r"), {"axis": 1, "interleave": False}, ("y",), 15),
    ]
    assert list(function.constants) == [tenth]
    assert function.constants[tenth].value == np.float16(0.1)
    assert list(function.outputs.items()) == [
        ("y", mil.TensorType("fp16", (1, 6, 1, 32))),
        ("b", mil.TensorType("fp16", (1, 2, 1, 32))),
    ]


@pytest.mark.parametrize("space", ["", " \n\t", " /* ( */ "])
def test_spacing_is_free(space):
    text = mil.build(every_op()).text
    respaced = text.replace(" = ", "=").replace(", ", ",")
    for symbol in "()[]{}<,;=":
        respaced = respaced.replace(symbol, f"{space}{symbol}{space}")
    assert to_text(mil.parse(respaced)) == text


def test_the_older_spelling_of_scalars():
    function = main(
        program('T y = softmax(x = x, axis = tensor<int32, []>(1))[name = tensor<string, []>("n")]')
    )
    assert (function.ops[0].params, function.ops[0].name) == ({"axis": 1}, "n")


@pytest.mark.parametrize(
    ("literal", "expected"),
    [
        ("fp16(-1)", -1),
        ("fp16(0.125000)", 0.125),
        ("fp16(+.5E1)", 5),
        ("fp16(-0x1.ffcp+15)", -65504),
        ("fp16(0X1P-24)", 2.0**-24),
        ("tensor<fp16, [4, 1, 1]>([[[1]], [[2]], [[0x1.8p1]], [[4.]]])", [[[1]], [[2]], [[3]], [[4]]]),
        ("tensor<fp16, [4, 1, 1]>([1, 2, 3, 4])", [[[1]], [[2]], [[3]], [[4]]]),
    ],
)
def test_literals(literal, expected):
    [constant] = main(program(f"T y = add(x = x, y = {literal})")).constants.values()
    np.testing.assert_array_equal(constant.value, np.array(expected, np.float16), strict=True)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("tensor<fp16, [1, 4, 1, 64]> y = exp(x = x)", r"y is declared as .*64\]>, but exp gives .*32\]>"),
        ("tensor<fp32, [1, 4, 1, 32]> y = exp(x = x)", "declared as tensor<fp32"),
        ("fp16 y = const()[val = int32(1)]", "declared as fp16, but const gives int32"),
        ("T y = exp(x = later)", "later is not defined"),
        ("T y = exp(x = y)", "y is not defined"),
        ("T x = exp(x = x)", "x is defined twice"),
        ("T tensor = exp(x = x)", "keyword or type name"),
        ("T y = exp(x = x, x = x)", "x is given twice"),
        ("T y = exp(x = x, mode = x)", "supports no argument mode"),
        ("T y = add(x = x)", "needs the argument y"),
        ("T y = exp(x = (x, x))", "not a list"),
        ("T y = exp(x = x", r"expected '\)'"),
        ("T y = exp(x = x) T z = exp(x = x)", "expected ';'"),
        ("T y exp(x = x)", "expected '=' and an op"),
        ("T y = add(x = x, y = 0.5)", r"a literal such as fp16\(0.5\), found '0.5"),
        ("T y = add(x = x, y = fp32(1))", "differ in element type"),
        ("T y = add(x = x, y = fp16(inf))", "no finite value"),
        ("T y = add(x = x, y = fp16(nan))", "no finite value"),
        ("T y = add(x = x, y = fp16(70000))", "no finite value"),
        ("T y = add(x = x, y = fp16(1_0))", "no finite value"),
        ("T y = add(x = x, y = fp16(0,5))", "1 elements, but 2 are written"),
        ("T y = add(x = x, y = tensor<fp16, [2]>([1 2]))", "commas and brackets"),
        ("T y = add(x = x, y = fp16(BLOBFILE(offset = uint64(64))))", r"expected BLOBFILE\(path"),
        ("T y = softmax(x = x, axis = int32(2147483648))", "no finite value of type int32"),
        ("T y = softmax(x = x, axis = fp16(1))", "axis must be a constant.*int32"),
        ("T y = reshape(x = x, shape = x)", "shape must be a constant"),
        ("T y = split(x = x, axis = int32(1), num_splits = int32(2))", "2 results, but 1 are declared"),
        ("tensor<fp16, [1, ?, 1, 32]> y = exp(x = x)", "no unknown sizes"),
        ("tensor<fp16, [1, 0, 1, 32]> y = exp(x = x)", "empty axis"),
        ("tensor<half, [1, 4, 1, 32]> y = exp(x = x)", "'half' is no type"),
        ("fp16 y = const(val = fp16(1))", "write val in its square brackets"),
        ("T y = constexpr_affine_dequantize(axis = int32(0))", "write axis in its square brackets"),
        ("T y = exp(x = x) /* \udcff */", "not valid UTF-8"),
    ],
)
def test_errors_name_the_line_and_the_cause(statement, message):
    with pytest.raises(Error, match=f"MIL line {FIRST_LINE + 1}: .*{message}"):
        mil.parse(program("T first = exp(x = x)", statement))


VALID = program("T y = exp(x = x)")
FUNCTION = VALID.removeprefix(HEADER).removesuffix("}\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", r"line 1: expected program\(1.3\), found the end"),
        (VALID.encode(), "must be a str, not bytes"),
        (HEADER + "}", "line 4: expected a function"),
        (VALID + "more", "line 8: expected nothing after the program"),
        (HEADER + FUNCTION * 2 + "}", "line 7: the function main is defined twice"),
        (program("T y = exp(x = x)", outputs="z"), "line 6: the variable z is not defined"),
        (program("T y = exp(x = x)", outputs="y, y"), "line 6: the output y is listed twice"),
        (program(inputs=f"{TENSOR} x, {TENSOR} x"), "line 4: the variable x is defined twice"),
    ],
)
def test_errors_outside_statements(text, message):
    with pytest.raises(Error, match=message):
        mil.parse(text)


def test_text_that_is_cut_short_is_always_refused():
    for length in range(len(FOREIGN)):
        with pytest.raises(Error, match="MIL line"):
            mil.parse(FOREIGN[:length])
