import json

import pytest
from expecttest import assert_expected_inline

from opsreg import ArgumentError
from opsreg.polynomials import Factor, Indexing, Path, Polynomial

STORED = '{"format":1,"inputs":[[[2,3],[3]]],"outputs":[[[3]]],"paths":[[[[0,0,"iu"],[0,1,"u"],[0,1,"u"]],[1,0,"u"],"i",[0.1,-2.0]]]}'


def test_the_stored_text_opens_and_is_written_the_same():
    polynomial = Polynomial.from_text(STORED)
    factors = Factor(0, 0, "iu"), Factor(0, 1, "u"), Factor(0, 1, "u")
    assert polynomial.paths == (Path(factors, Factor(1, 0, "u"), "i", (0.1, -2.0)),)
    assert (polynomial.sizes, polynomial.text) == ([9, 3], STORED)


def test_the_derivative_of_a_power_is_one_path():
    paths = Polynomial.from_text(STORED).derivative([0]).paths
    assert [(path.output, path.coefficients) for path in paths] == [
        ((2, 0, "iu"), (0.1, -2.0)),
        ((2, 1, "u"), (0.2, -4.0)),
    ]


def refusal(text):
    with pytest.raises(ArgumentError) as caught:
        Polynomial.from_text(text)
    return str(caught.value)


def test_bad_text_is_refused_by_its_cause():
    edits = [
        ('"format":1', '"format":2'),
        ('"paths"', '"roads"'),
        ("[2,3]", "[2,-3]"),
        ("[2,3]", '[2,"3); import os"]'),
        ("[2,3]", "[65536,65536]"),
        ("[2,3]", "[2,4]"),
        ('[0,0,"iu"]', '[1,0,"u"]'),
        ('[0,0,"iu"]', '[0,2,"iu"]'),
        ('[0,0,"iu"]', '[0,0,"uu"]'),
        ('[0,0,"iu"]', '[0,0,"iu"],' * 14 + '[0,0,"iu"]'),
        ('"i",', '"j",'),
        ("0.1,", ""),
        ("0.1", "NaN"),
        ("0.1", '"exit()"'),
        ("0.1", "9" * 400),
    ]
    texts = [*(STORED.replace(*edit) for edit in edits), "", "[1]", " " * (2**25 + 1)]
    assert_expected_inline(
        "\n".join(map(refusal, texts)),
        """\
the polynomial has format 2, but this opsreg reads 1
polynomial is not the text of one (KeyError: 'paths')
the polynomial has a segment of shape [2, -3]
the polynomial has a segment of shape [2, '3); import os']
the polynomial has 4,294,967,299 elements in an operand, but may have at most 268,435,456
path 0 of the polynomial gives u the extents 4 and 3
path 0 of the polynomial names operand 1, where it needs one in range(0, 1)
path 0 of the polynomial names segment 2, which operand 0 lacks
path 0 of the polynomial has the subscripts 'uu' for the shape [2, 3]
path 0 of the polynomial has 17 factors, but may have at most 16
path 0 of the polynomial has coefficients over 'j', which its segments lack
path 0 of the polynomial has 1 coefficients, but needs 2
path 0 of the polynomial has a coefficient that is not a finite number
path 0 of the polynomial has a coefficient that is not a finite number
polynomial is not the text of one (OverflowError: int too large to convert to float)
polynomial is not the text of one (JSONDecodeError: Expecting value: line 1 column 1 (char 0))
polynomial is not the text of one (TypeError: list indices must be integers or slices, not str)
the polynomial has 33,554,433 characters as text, but may have at most 33,554,432""",
    )


def test_too_many_paths_are_refused():
    fields = json.loads(STORED) | {"paths": [[[], [1, 0, "u"], "", [1]]] * 200_001}
    assert "200,001 paths, but may have at most 200,000" in refusal(json.dumps(fields))


def test_indexing_names_a_row_for_each_operand():
    assert Indexing.of("e, 0, s -> 1", 3, 1) == (("e", 0, "s"), (1,))
    with pytest.raises(ArgumentError, match="must be like"):
        Indexing.of("e,x->e", 2, 1)
    with pytest.raises(ArgumentError, match="has 3 inputs and 1 outputs"):
        Indexing.of("e,e->e", 3, 1)
