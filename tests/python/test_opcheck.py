"""PyTorch's own checks of each public op's schema, shapes, autograd and tracing."""

import pytest
import torch
from samples import NOT_TRACED, all_samples, on, overload_named

SAMPLES = all_samples()


@pytest.mark.parametrize(("name", "arguments"), SAMPLES, ids=[name for name, _ in SAMPLES])
def test_opcheck(name, arguments, device):
    checks = ["test_schema", "test_autograd_registration"]
    if name not in NOT_TRACED:
        checks += ["test_faketensor", "test_aot_dispatch_dynamic"]
    torch.library.opcheck(
        overload_named(name), on(device, arguments), test_utils=checks, atol=1e-4, rtol=1e-4
    )


def test_each_public_op_has_a_sample():
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    public = {op for space, _, op in names if space == "offgrid" and not op.startswith("_")}
    assert public == {name for name, _ in SAMPLES}
