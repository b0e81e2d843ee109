"""Holds the simulator to code that others wrote. Run it under scripts/simulate.

Triton's AMD back end compiles small kernels that use the instructions in question, and their
simulated results must be NumPy's. The numbers are small integers, so any order of summing is exact.
"""

import ctypes
import os
import struct

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language.amd.cdna4 import async_copy

ARCH = os.environ["HIPKV_SIMULATOR_ARCH"]
LANES, IS_FNUZ = 64, ARCH == "gfx942"
# The simulator lacks the mode in which conversions saturate. No number here is that large.
SATURATE, NOP = bytes.fromhex("c10500ba01000000"), bytes.fromhex("000080bf")
triton.knobs.amd.use_buffer_ops = False  # the simulator lacks their descriptors
hip = ctypes.CDLL(os.environ["ROCM_PATH"] + "/lib/libamdhip64.so.7")
hip.__hipRegisterFatBinary.restype = ctypes.c_void_p
random = np.random.default_rng(0)
registered = []  # the runtime keeps pointers to these


class Dim3(ctypes.Structure):
    _fields_ = [(axis, ctypes.c_uint32) for axis in "xyz"]


@triton.jit
def sum_rows(source, result, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows = tl.arange(0, ROWS)
    values = tl.load(source + rows[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :])
    tl.store(result + rows, tl.sum(values, 1))


@triton.jit
def multiply(source, result, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows, depth = tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    codes = source.to(tl.pointer_type(tl.float8e4nv))
    left = tl.load(codes + rows[:, None] * COLUMNS + depth[None, :])
    right = tl.load(codes + (ROWS + rows[None, :]) * COLUMNS + depth[:, None])
    tl.store(result + rows[:, None] * ROWS + rows[None, :], tl.dot(left, right))


@triton.jit
def multiply_transposed(source, result, DEPTH: tl.constexpr):
    """Only the left operand must be transposed, so a wrong order of its depth would show."""
    side, depth = tl.arange(0, 16), tl.arange(0, DEPTH)
    numbers = source.to(tl.pointer_type(tl.bfloat16))
    left = tl.load(numbers + side[:, None] + depth[None, :] * 16)
    right = tl.load(numbers + (16 + side[None, :]) * DEPTH + depth[:, None])
    tl.store(result + side[:, None] * 16 + side[None, :], tl.dot(left, right))


@triton.jit
def multiply_mixed(source, result, DEPTH: tl.constexpr, IS_FNUZ: tl.constexpr):
    """Only the e4m3 must be transposed. Triton makes it the instruction's left operand."""
    side, depth = tl.arange(0, 16), tl.arange(0, DEPTH)
    e4m3 = source.to(tl.pointer_type(tl.float8e4b8 if IS_FNUZ else tl.float8e4nv))
    e5m2 = source.to(tl.pointer_type(tl.float8e5b16 if IS_FNUZ else tl.float8e5))
    left = tl.load(e5m2 + (16 + side[:, None]) * DEPTH + depth[None, :])
    right = tl.load(e4m3 + side[None, :] + depth[:, None] * 16)
    tl.store(result + side[:, None] * 16 + side[None, :], tl.dot(left, right))


@triton.jit
def multiply_mxfp4(source, result):
    """32 rows of 64 bytes of codes, and then four scales for each."""
    side, depth, groups = tl.arange(0, 16), tl.arange(0, 64), tl.arange(0, 4)
    codes = source.to(tl.pointer_type(tl.uint8))
    left = tl.load(codes + side[:, None] * 64 + depth[None, :])
    right = tl.load(codes + (16 + side[None, :]) * 64 + depth[:, None])
    scales = codes + 32 * 64 + side[:, None] * 4 + groups[None, :]
    product = tl.dot_scaled(left, tl.load(scales), "e2m1", right, tl.load(scales + 64), "e2m1")
    tl.store(result + side[:, None] * 16 + side[None, :], product)


@triton.jit
def multiply_mxfp8(source, result):
    """32 rows of 128 codes, and then four scales for each."""
    side, depth, groups = tl.arange(0, 16), tl.arange(0, 128), tl.arange(0, 4)
    codes = source.to(tl.pointer_type(tl.uint8))
    left = tl.load(codes + side[:, None] * 128 + depth[None, :])
    right = tl.load(codes + (16 + side[None, :]) * 128 + depth[:, None])
    scales = codes + 32 * 128 + side[:, None] * 4 + groups[None, :]
    product = tl.dot_scaled(left, tl.load(scales), "e4m3", right, tl.load(scales + 64), "e4m3")
    tl.store(result + side[:, None] * 16 + side[None, :], product)


@triton.jit
def round_to_e5m2(source, result):
    places = tl.arange(0, 1024)
    tl.store(result + places, tl.load(source + places).to(tl.float8e5b16).to(tl.float32))


@gluon.jit
def copy_through_lds(source, result):
    """Other lanes read what a lane has loaded."""
    pieces: gl.constexpr = gl.BlockedLayout([4], [64], [1], [0])
    words: gl.constexpr = gl.BlockedLayout([1], [64], [1], [0])
    shared = gl.allocate_shared_memory(gl.float32, [512], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    async_copy.global_load_to_shared(shared, source + gl.arange(0, 512, pieces))
    # Triton's own wait would have the kernel ask for registers that the simulator lacks.
    wait: gl.constexpr = "s_waitcnt vmcnt(0)"
    gl.inline_asm_elementwise(wait, "=v,~{memory}", [], gl.int32, is_pure=False, pack=1)
    gl.store(result + gl.arange(0, 512, words), shared.load(words))


@triton.jit
def widen(source, result):
    places = tl.arange(0, 256)
    codes = tl.load(source.to(tl.pointer_type(tl.float8e4nv)) + places)
    tl.store(result + places, codes.to(tl.bfloat16).to(tl.float32))


@gluon.jit
def swap_with_lanes(source, result, LAYOUT: gl.constexpr):
    """A sum would not tell which halves change places. A change of layout does."""
    plain: gl.constexpr = gl.BlockedLayout([1], [64], [1], [0])
    values = gl.load(source + gl.arange(0, 128, plain))
    gl.store(result + gl.arange(0, 128, LAYOUT), gl.convert_layout(values, LAYOUT))


def register(name, code):
    """Wraps a code object as Clang does, and returns the address that launches it."""
    magic, target, start = b"__CLANG_OFFLOAD_BUNDLE__", ARCH.encode(), 4096
    header = magic + struct.pack("<4Q", 1, start, len(code), len(target)) + target
    bundle = ctypes.create_string_buffer(header.ljust(start, b"\0") + code)
    symbol = ctypes.create_string_buffer(name.encode())
    registered.extend((bundle, symbol))
    binary = hip.__hipRegisterFatBinary(struct.pack("<2IQ", 0, 1, ctypes.addressof(bundle)))
    hip.__hipRegisterFunction(ctypes.c_void_p(binary), symbol, symbol)
    return symbol


def allocate(size):
    pointer = ctypes.c_void_p()
    assert hip.hipMalloc(ctypes.byref(pointer), ctypes.c_size_t(size)) == 0
    return pointer


def check(function, source, expected, *instructions, is_aligned=False, waves=1, **constants):
    signature = {"source": "*fp32", "result": "*fp32"} | dict.fromkeys(constants, "constexpr")
    hints = {(0,): [["tt.divisibility", 16]]} if is_aligned else {}
    kind = GluonASTSource if function.is_gluon() else ASTSource
    kernel = triton.compile(
        kind(function, signature, constants, hints),
        target=GPUTarget("hip", ARCH, LANES),
        options={"num_warps": waves, "matrix_instr_nonkdim": 16},
    )
    for instruction in instructions:
        assert instruction in kernel.asm["amdgcn"], f"Triton no longer uses {instruction}"

    # Triton adds two arguments for scratch memory, which these kernels do not use.
    result = np.empty(expected.size, np.float32)
    pointers = [allocate(size) for size in (source.nbytes, result.nbytes, 0, 0)]
    ctypes.memmove(pointers[0], source.tobytes(), source.nbytes)
    status = hip.hipLaunchKernel(
        register(kernel.metadata.name, kernel.asm["hsaco"].replace(SATURATE, 2 * NOP)),
        Dim3(1, 1, 1),
        Dim3(waves * LANES, 1, 1),
        (ctypes.c_void_p * len(pointers))(*map(ctypes.addressof, pointers)),
        ctypes.c_size_t(kernel.metadata.shared),
        None,
    )
    assert status == 0 and hip.hipDeviceSynchronize() == 0
    ctypes.memmove(result.ctypes.data, pointers[1], result.nbytes)
    np.testing.assert_array_equal(result, expected)
    print(f"{ARCH}: agrees on {', '.join(instructions)}")


def check_sums(rows, *instructions):
    values = random.integers(-9999, 9999, (rows, LANES // rows)).astype(np.float32)
    check(sum_rows, values, values.sum(1), *instructions, ROWS=rows, COLUMNS=LANES // rows)


def check_fp8_product(*instructions):
    codes_of_0_to_8 = np.array([0, 0x38, 0x40, 0x44, 0x48, 0x4A, 0x4C, 0x4E, 0x50], np.uint8)
    values = random.integers(-8, 9, (2, 16, 128))
    codes = codes_of_0_to_8[abs(values)] | (values < 0).astype(np.uint8) << 7
    product = values[0] @ values[1].T
    check(multiply, codes, product.ravel(), *instructions, ROWS=16, COLUMNS=128)


def check_transposed_read():
    left, right = random.integers(-99, 99, (32, 16)), random.integers(-99, 99, (16, 32))
    numbers = np.concatenate([left.ravel(), right.ravel()]).astype(np.float32)
    bf16 = (numbers.view(np.uint32) >> 16).astype(np.uint16)
    check(multiply_transposed, bf16, (right @ left).T.ravel(), "ds_read_b64_tr_b16", DEPTH=32)


def value_of(codes, fraction_bits):
    """Of finite codes, in the chip's encoding."""
    exponents, fractions = np.divmod(codes % 128 / 2**fraction_bits, 1)
    bias = 2 ** (6 - fraction_bits) - (not IS_FNUZ)
    sizes = np.where(exponents, 1 + fractions, 2 * fractions) * 2 ** (exponents - bias)
    return np.where(codes < 128, sizes, -sizes)


def check_mixed_product(depth, *instructions):
    """Each operand has few exponents, so the sums are exact."""
    e4m3, e5m2 = random.integers(48, 72, (depth, 16)), random.integers(56, 72, (16, depth))
    e4m3, e5m2 = (codes + 128 * random.integers(0, 2, codes.shape) for codes in (e4m3, e5m2))
    codes = np.concatenate([e4m3.ravel(), e5m2.ravel()]).astype(np.uint8)
    product = (value_of(e5m2, 2) @ value_of(e4m3, 3)).ravel()
    check(multiply_mixed, codes, product, *instructions, DEPTH=depth, IS_FNUZ=IS_FNUZ)


def check_mxfp4_product():
    """For a single wave, Triton would decode to bf16."""
    codes, scales = random.integers(0, 16, (32, 128)), random.integers(126, 130, (32, 4))
    magnitudes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8]
    values = np.where(codes < 8, magnitudes, -magnitudes) * 2.0 ** (scales - 127).repeat(32, 1)
    packed = np.concatenate([(codes[:, ::2] + 16 * codes[:, 1::2]).ravel(), scales.ravel()])
    product = (values[:16] @ values[16:].T).ravel()
    instructions = "v_mfma_scale_f32_16x16x128_f8f6f4", "cbsz:4 blgp:4"
    check(multiply_mxfp4, packed.astype(np.uint8), product, *instructions, waves=2)


def check_scaled_widening():
    """A single wave decodes to bf16."""
    codes = random.integers(56, 72, (32, 128)) + 128 * random.integers(0, 2, (32, 128))
    scales = random.integers(126, 129, (32, 4))
    values = value_of(codes, 3) * 2.0 ** (scales - 127).repeat(32, 1)
    packed = np.concatenate([codes.ravel(), scales.ravel()]).astype(np.uint8)
    product = (values[:16] @ values[16:].T).ravel()
    check(multiply_mxfp8, packed, product, "v_cvt_scalef32_pk_bf16_fp8")


def check_rounding_to_e5m2():
    """Every code, every tie and the numbers on either side of it."""
    below = np.repeat(np.arange(128), 4)
    low, high = value_of(below, 2), value_of(np.minimum(below + 1, 127), 2)
    part = np.tile([0, 0.49, 0.5, 0.51], 128)
    values = (low + part * (high - low)).astype(np.float32)
    nearest = np.where((part > 0.5) | (part == 0.5) & (below % 2 == 1), high, low)
    both = np.concatenate([values, -values]), np.concatenate([nearest, -nearest])
    check(round_to_e5m2, *both, "v_cvt_pk_bf8_f32", "v_cvt_pk_f32_bf8")


def check_direct_load():
    values = np.arange(512, dtype=np.float32)
    check(copy_through_lds, values, values, "global_load_lds_dwordx4", is_aligned=True)


def check_widening():
    codes = np.arange(256)
    values = np.where(codes % 128 == 127, np.nan, value_of(codes, 3))
    check(widen, codes.astype(np.uint8), values, "v_cvt_scalef32_pk_bf16_fp8")


def check_swap(distance):
    lane_bits = [[LANES if bit == distance else bit] for bit in (1, 2, 4, 8, 16, 32)]
    layout = gl.DistributedLinearLayout([[distance]], lane_bits, [], [], [128])
    values = np.arange(128, dtype=np.float32)
    check(swap_with_lanes, values, values, f"v_permlane{distance}_swap", LAYOUT=layout)


check_sums(1, *(f"row_shr:{by}" for by in (1, 2, 4, 8)), "row_bcast:15", "row_bcast:31")
check_sums(4, "row_ror:8", "row_half_mirror", "quad_perm:[1,0,3,2]", "quad_perm:[2,3,0,1]")
if ARCH == "gfx942":
    check_mixed_product(32, "v_mfma_f32_16x16x32_fp8_bf8")
    check_rounding_to_e5m2()
if ARCH == "gfx950":
    check_mixed_product(128, "v_mfma_f32_16x16x128_f8f6f4", "blgp:1", "ds_read_b64_tr_b8")
    check_mxfp4_product()
    check_direct_load()
    check_swap(16)
    check_swap(32)
    check_fp8_product("v_mfma_f32_16x16x128_f8f6f4")
    check_transposed_read()
    check_widening()
    check_scaled_widening()
