"""Tests the static analysis of `when` expressions, with the CEL library as the reference."""

from datetime import UTC, datetime
from random import Random

import pytest

from orderlane.schemas.errors import InputError
from orderlane.schemas.lifecycle import expression_types as types
from orderlane.schemas.lifecycle.expressions import check_expression, compile_expression

SAMPLES_BY_TYPE = {
    "int": 1,
    "string": "1",
    "bool": False,
    "timestamp": datetime(2027, 1, 4, 12, tzinfo=UTC),
    "map": {"a": "1"},
    "list": [{"code": "fee", "payer": "customer", "payee": "merchant", "amount": 1}],
}
SAMPLE_VARIABLES = {name: SAMPLES_BY_TYPE[kind.name] for name, kind in types.VARIABLES.items()}
LITERALS_BY_TYPE = {
    "int": "2",
    "uint": "2u",
    "double": "2.5",
    "string": "'2'",
    "bool": "true",
    "timestamp": "now",
    "duration": "duration('2h')",
    "list": "[2]",
    "map": "attributes",
}


@pytest.mark.parametrize(
    "source",
    [
        '!("alcohol" in attributes) || "age_checked" in attributes',
        "has(attributes.a) && int(attributes['a']) < 0x12",
        "deadline == null || now + duration('1h30m') > deadline",
        "decision_charges.exists(c, c.payer == 'customer' && c['amount'] * 10 >= total)",
        "['fee', 'tip',].exists(code, decision_charges.exists(c, c.code == code))",
        "['a', 'b'].exists_one(k, k in attributes)",
        "goods <= {'1': 100, 'EUR': 1000}[currency] // Not map(x, y), and not ((((",
        r"""lane != r'\' && lane != '''it's).map(''' && lane != "\"//" """,
        "(historical ? .5 : 1e3) > -version",
        "(" * 31 + "true" + ")" * 31,
        f"lane != '{'x' * 490}'",
    ],
    ids=lambda source: source[:40],
)
def test_a_valid_expression_is_accepted_and_evaluates(source):
    check_expression(source)
    expression = compile_expression(source)

    assert expression.evaluate({name: SAMPLE_VARIABLES[name] for name in expression.variables})


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        (f"lane != '{'x' * 491}'", "has 501 characters"),
        ("(" * 240 + "true" + ")" * 240, "too deep"),
        ("1" + "+1" * 240 + ">0", "too deep"),
        ("!" * 490 + "true", "too deep"),
        ("true?true:" * 49 + "true", "too deep"),
        ("decision_charges.all(a, decision_charges.all(b, a == b))", "too costly"),
        ("decision_charges.filter(c, true).size() > 0", "calls filter"),
        ("(historical ? {} : attributes).exists(k, true)", "whose order is undefined"),
        ("decision_charges.all(c, size([attributes]) > 0)", "too costly"),
        ("decision_charges.all(c, attributes == decision_attributes)", "too costly"),
        ("[1].map(x, x) == [1]", "calls map, which is not available"),
        ("[1].// x\nmap (x, x) == [1]", "calls map, which is not available"),
        ("lane.matches('a*')", "calls matches, which is not available"),
        ("[1].all(x, true) && x > 0", "unknown variable x"),
        ("true || goods > 'a'", "applies > to the wrong type: int and string"),
        ("goods > 5 && attributes.age >= 18", "applies >= to the wrong type: string and int"),
        ("attributes['age'] == 18", "applies == to the wrong type"),
        ("goods in ['1']", "applies in to the wrong type"),
        ("goods * 0.1 > 1", "wrong type: int and double"),
        ("goods > 5 ? 1 : true", "mixes the types bool and int"),
        ("attributes.age", "does not evaluate to true or false"),
        ("['a'].all(k, k)", "type string as the condition of all"),
        ("decision_charges.all(c, c.amout > 0)", "did you mean amount?"),
        ("now.getHours('Europe/Berlin') > 1", "time zone"),
        ("now > now + duration('1h 30m')", "invalid literal duration('1h 30m')"),
        ("goods >= 15.00", "compares goods with a decimal number"),
        ("payment_method != 'Cash'", "use card, cash"),
        ("delivery in ['arrived', 'pickedup']", "compares delivery with 'pickedup'"),
        ("goods > 1 and tip > 1", "write && there"),
        ("has()", "passes 0 arguments to has"),
        ("true || now > now + duration('five')", "invalid literal duration('five')"),
        ("now > timestamp('2027-01-04')", "invalid literal timestamp"),
        ("goods = 1", "not valid CEL at '='"),
        ("goods >", "not valid CEL at the end"),
        ("goods > 99999999999999999999", "not valid CEL at its line 1, column 9"),
        ("has(goods)", "not valid CEL"),
        ("lane{a: 1} == 1", "not valid CEL"),
    ],
    ids=lambda text: text[:40],
)
def test_an_invalid_expression_is_rejected_with_its_cause(source, expected_message):
    with pytest.raises(InputError) as exc_info:
        check_expression(source)

    assert expected_message in str(exc_info.value)
    assert "; " in str(exc_info.value)


def iterate_overload_calls():
    for table in types.FUNCTIONS, types.METHODS, types.OPERATORS:
        for name, overloads in table.items():
            for argument_types, result_type in overloads.items():
                first, *rest = (LITERALS_BY_TYPE[kind] for kind in argument_types)
                if table is types.METHODS:
                    yield f"{first}.{name}({''.join(rest)})", result_type
                elif name in ("timestamp", "duration"):
                    yield f"{name}(string({LITERALS_BY_TYPE[name]}))", result_type
                else:
                    yield f"{first} {name} {rest[0]}" if rest else f"{name}({first})", result_type


def test_the_library_implements_every_declared_overload():
    for call, result_type in iterate_overload_calls():
        # An ordering operator raises unless the library's result has a comparable type.
        comparison = "|| false" if result_type == "bool" else f">= {LITERALS_BY_TYPE[result_type]}"
        result = compile_expression(f"({call}) {comparison}").evaluate(SAMPLE_VARIABLES)

        assert isinstance(result, bool), call


def test_an_accepted_expression_has_no_type_error_in_the_library():
    templates = ["{} ? {} : {}", "({})", "!{}", "-{}", "[{}, {}]", "{}[{}]", "{}.a", "size({})"]
    templates += ["{}.all(k, {})", "{}.exists(k, k == {})", "{}.exists_one(k, {})", "int({})"]
    templates += [f"{{}} {operator} {{}}" for operator in (*types.OPERATORS, "==", "!=", "in")]
    random, operands = Random(18), [*LITERALS_BY_TYPE.values(), "decision_charges", "goods"]
    for _ in range(4000):
        operand = random.choice(templates).format(*random.choices(operands, k=3))
        try:
            compile_expression(f"({operand}) != null").evaluate(SAMPLE_VARIABLES)
        except InputError, LookupError, ArithmeticError:
            continue
        if len(operand) < 60 and operand not in operands:
            operands.append(operand)

    assert len(operands) > 300
