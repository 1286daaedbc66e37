"""torch's TF32 switches, in fresh processes, since nothing can put them back as they start."""

import pytest
import torch
from helpers import run_python

SCRIPT = """
import os, torch
from pylatent import wrap_module
from pylatent.models.inference.precision import precision_context
b = torch.backends
SWITCHES = b.cudnn.conv, b.cudnn.rnn, b.cuda.matmul, b.mkldnn.conv, b.mkldnn.matmul
OLDER = [lambda: b.cudnn.allow_tf32, lambda: b.cuda.matmul.allow_tf32]
OLDER.append(torch.get_float32_matmul_precision)
PROGRAMS = [
    "",
    "b.fp32_precision = 'tf32'",
    "b.fp32_precision = 'ieee'",
    "b.fp32_precision = 'tf32'; b.cudnn.fp32_precision = 'tf32'",
    "b.fp32_precision = 'tf32'; torch.set_float32_matmul_precision('high')",
    "torch.set_float32_matmul_precision('medium')",
    "b.cudnn.allow_tf32 = b.cuda.matmul.allow_tf32 = b.cudnn.benchmark = True",
    "b.cudnn.allow_tf32 = False",
    "b.cudnn.conv.fp32_precision = 'tf32'",
]

def read(older):
    try:
        return older()
    except RuntimeError:
        return "raises"

def behaviour():
    '''What the switches say now, and after each later change to their parents.'''
    seen = [b.cudnn.benchmark, *map(read, OLDER), *(x.fp32_precision for x in SWITCHES)]
    for parent in b, b.cudnn:
        for value in "ieee", "tf32", "none":
            parent.fp32_precision = value
            seen += [x.fp32_precision for x in SWITCHES]
    return seen

def in_a_fork(function):
    reader, writer = os.pipe()
    if not os.fork():
        try:
            os.write(writer, repr(function()).encode())
        except BaseException as error:
            os.write(writer, repr(error).encode())
        os._exit(0)
    os.wait()
    return os.read(reader, 1 << 16).decode()

def after(program, device, wanted):
    exec(program)
    if device:
        with precision_context(torch.device(device), wanted, tune=False):
            own = SWITCHES[:3] if device == "cuda" else SWITCHES[3:]
            assert {x.fp32_precision.replace("none", "ieee") for x in own} == {wanted}
            if device == "cuda" and "fp32_precision" not in program:
                assert b.cuda.matmul.allow_tf32 == (wanted == "tf32")
                assert torch.get_float32_matmul_precision() in ("highest", "high", "medium")
    return behaviour()

for program in PROGRAMS:
    untouched = in_a_fork(lambda: after(program, None, None))
    for case in ("cpu", "ieee"), ("cuda", "ieee"), ("cuda", "tf32"):
        found = in_a_fork(lambda: after(program, *case))
        assert found == untouched, (program, case, found, untouched)

class WithFlags(torch.nn.Module):
    def forward(self, x):
        with b.cudnn.flags(enabled=False):
            return x

model = wrap_module(WithFlags(), 8)
with precision_context(torch.device("cuda")):
    model(torch.zeros(1, 3, 8, 8))
    assert b.cudnn.conv.fp32_precision == b.cudnn.rnn.fp32_precision == "ieee"
print("done")
"""


@pytest.mark.skipif(torch.cuda.is_available(), reason="forks, which CUDA does not allow")
def test_float32_is_as_stated_and_the_program_behaves_afterwards_as_if_untouched():
    assert run_python(SCRIPT) == "done\n"
