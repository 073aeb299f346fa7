"""Generates Inductor's uniform random numbers on x86, eight at a time.

Inductor makes them one by one inside vectorised loops, which takes most of a dropout's time, and two
or three times as long in some kernels as in others. This gives the same numbers: the first word of
Philox4x32-10 (Salmon et al., 2011), keyed by the seed, with the element's offset as the counter.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch._inductor.codegen import cpp
from torch._inductor.codegen.common import BracesBuffer
from torch._inductor.cpu_vec_isa import pick_vec_isa

from remat._torch.inductor import V

# Each word lies in the low half of a 64-bit lane. The multiplication ignores the other half.
_CODE = """\
[&]()
{{
    int64_t words[{lanes}];
    float result[{lanes}];
    {offset}.store(words);
    for (int at = 0; at < {lanes}; at += 8)
    {{
        const __m256i* counters = (const __m256i*)(words + at);
        __m256i a[2] = {{_mm256_loadu_si256(counters), _mm256_loadu_si256(counters + 1)}};
        __m256i b[2] = {{}}, c[2] = {{}}, d[2] = {{}};
        _Pragma("GCC unroll 20")
        for (uint32_t turn = 0; turn < 20; turn++)
        {{
            uint32_t half = turn % 2, round = turn / 2;
            __m256i key0 = _mm256_set1_epi32(uint32_t({seed}) + round * 0x9E3779B9u);
            __m256i key1 = _mm256_set1_epi32(round * 0xBB67AE85u);
            __m256i p = _mm256_mul_epu32(a[half], _mm256_set1_epi64x(0xD2511F53));
            __m256i q = _mm256_mul_epu32(c[half], _mm256_set1_epi64x(0xCD9E8D57));
            a[half] = _mm256_xor_si256(_mm256_srli_epi64(q, 32), _mm256_xor_si256(b[half], key0));
            c[half] = _mm256_xor_si256(_mm256_srli_epi64(p, 32), _mm256_xor_si256(d[half], key1));
            b[half] = q, d[half] = p;
        }}
        __m256 low = _mm256_shuffle_ps(_mm256_castsi256_ps(a[0]), _mm256_castsi256_ps(a[1]), 0x88);
        __m256i bits = _mm256_permute4x64_epi64(_mm256_castps_si256(low), 0xD8);
        __m256 drawn = _mm256_cvtepi32_ps(_mm256_and_si256(bits, _mm256_set1_epi32(0x7FFFFFFF)));
        _mm256_storeu_ps(result + at, _mm256_mul_ps(drawn, _mm256_set1_ps(uint32_to_uniform_float(1))));
    }}
    return {vector}::loadu(result);
}}
()"""


@contextlib.contextmanager
def vectorised() -> Iterator[None]:
    stock = cpp.CppVecOverrides.rand

    def rand(seed: Any, offset: Any) -> Any:
        lanes = V.kernel.tiling_factor
        usable = "avx" in str(pick_vec_isa()) and lanes % 8 == 0
        is_vector = getattr(offset, "is_vec", False) and offset.dtype is torch.int64
        if not (usable and is_vector) or getattr(seed, "is_vec", True):
            return stock(seed, offset)
        code, vector = BracesBuffer(), V.kernel._get_vec_type(torch.float32)
        text = _CODE.format(lanes=lanes, seed=seed, offset=offset, vector=vector)
        code.writelines(text.split("\n"))
        return code

    with mock.patch.object(cpp.CppVecOverrides, "rand", staticmethod(rand)):
        yield
