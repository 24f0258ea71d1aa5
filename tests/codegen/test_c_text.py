from nnkiln.codegen.c import quoted


def test_text_from_a_model_cannot_leave_its_quotes():
    assert quoted('a "b"\n*/ \\ ??/ %n é') == r'"a \042b\042\012\052\057 \134 \077\077\057 \045n \303\251"'
