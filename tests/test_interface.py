import inspect

import srzoo


def test_public_functions_have_inspectable_signatures():
    """`inspect.signature` fails if an annotation names what only a type checker imports."""
    exports = [getattr(srzoo, name) for name in srzoo.__all__]
    signatures = {item: inspect.signature(item) for item in exports if inspect.isfunction(item)}
    assert signatures[srzoo.load].parameters["step"].default == "best"
