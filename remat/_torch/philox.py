"""Inductor's uniform random numbers on x86, four at a time.

Its own code makes them one by one inside vectorised loops, which takes most of a dropout's time, and two
or three times as long in some kernels as in others. This gives the same numbers: the first word of
Philox4x32-10 (Salmon et al., 2011), keyed by the seed, with the element's offset as the counter.
"""

from __future__ import annotations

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
    for (int at = 0; at < {lanes}; at += 4)
    {{
        __m256i a = _mm256_loadu_si256((const __m256i*)(words + at));
        __m256i b = _mm256_setzero_si256(), c = b, d = b;
        uint32_t key0 = {seed}, key1 = 0;
        _Pragma("GCC unroll 10")
        for (int round = 0; round < 10; round++, key0 += 0x9E3779B9u, key1 += 0xBB67AE85u)
        {{
            __m256i p = _mm256_mul_epu32(a, _mm256_set1_epi64x(0xD2511F53));
            __m256i q = _mm256_mul_epu32(c, _mm256_set1_epi64x(0xCD9E8D57));
            b = _mm256_xor_si256(b, _mm256_set1_epi32(key0));
            d = _mm256_xor_si256(d, _mm256_set1_epi32(key1));
            a = _mm256_xor_si256(_mm256_srli_epi64(q, 32), b), b = q;
            c = _mm256_xor_si256(_mm256_srli_epi64(p, 32), d), d = p;
        }}
        _mm256_storeu_si256((__m256i*)(words + at), a);
    }}
    for (int at = 0; at < {lanes}; at++) result[at] = uint32_to_uniform_float(words[at]);
    return {vector}::loadu(result);
}}
()"""


@contextlib.contextmanager
def vectorised() -> Iterator[None]:
    stock = cpp.CppVecOverrides.rand

    def rand(seed: Any, offset: Any) -> Any:
        lanes = V.kernel.tiling_factor
        usable = "avx" in str(pick_vec_isa()) and lanes % 4 == 0
        is_vector = getattr(offset, "is_vec", False) and offset.dtype is torch.int64
        if not (usable and is_vector) or getattr(seed, "is_vec", True):
            return stock(seed, offset)
        code, vector = BracesBuffer(), V.kernel._get_vec_type(torch.float32)
        code.writelines(
            _CODE.format(lanes=lanes, seed=seed, offset=offset, vector=vector).split("\n")
        )
        return code

    with mock.patch.object(cpp.CppVecOverrides, "rand", staticmethod(rand)):
        yield
