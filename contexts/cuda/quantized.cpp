#include "contexts/cuda/quantized.h"

#include "contexts/codegen/text.h"

namespace trestle::cuda {
namespace {

Quantization quantizationOf(const Call& call) {
  return static_cast<Quantization>(call.attrs.integer("quantization"));
}

bool isDecoded(DType dtype) { return dtype == DType::f32 || dtype == DType::f16 || dtype == DType::bf16; }

}  // namespace

const std::string_view decodingFunctions = R"(
enum Format : u32 { Q4_0, Q4_1, Q5_0, Q8_0, Q4_K, Q6_K, IN_f32, IN_f16, IN_bf16 };
INLINE f32 halfAt(const u8* p) { return widen_f16(*(const f16*)p); }
// Eight bytes, each shifted down and masked.
INLINE uint2 fieldsAt(const u8* p, u32 shift, u32 mask) {
  const f16* const pairs = (const f16*)p;
  return {(pairs[0] | (u32)pairs[1] << 16) >> shift & mask * 0x01010101u, (pairs[2] | (u32)pairs[3] << 16) >> shift & mask * 0x01010101u};
}
INLINE void eight(u32 format, const u8* row, u32 k, f32 (&w)[8]) {
  if (format >= IN_f32) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      w[i] = format == IN_f32 ? ((const f32x4*)row)[k / 4 + i / 4].e[i % 4]
           : format == IN_f16 ? widen_f16(((const f16x8*)row)[k / 8].e[i]) : widen_bf16(((const bf16x8*)row)[k / 8].e[i]);
    }
    return;
  }
  // Each number is scale * (code - middle) + offset. Adding -0 changes nothing, not even a sign.
  const u32 j = k % 32, nibble = j / 16 * 4, run = k % 256 / 32;
  f32 scale, middle = 0, offset = -0.f;
  uint2 codes;
  if (format == Q4_0) {
    const u8* const block = row + k / 32 * 18;
    scale = halfAt(block), middle = 8, codes = fieldsAt(block + 2 + j % 16, nibble, 15);
  } else if (format == Q4_1) {
    const u8* const block = row + k / 32 * 20;
    scale = halfAt(block), offset = halfAt(block + 2), codes = fieldsAt(block + 4 + j % 16, nibble, 15);
  } else if (format == Q5_0) {
    const u8* const block = row + k / 32 * 22;
    const u32 tops = block[2 + j / 8];
    scale = halfAt(block), middle = 16, codes = fieldsAt(block + 6 + j % 16, nibble, 15);
    codes.x |= (tops & 15) * 0x02040810u & 0x10101010u, codes.y |= (tops >> 4) * 0x02040810u & 0x10101010u;
  } else if (format == Q8_0) {
    const u8* const block = row + k / 32 * 34;
    scale = halfAt(block), middle = 128, codes = fieldsAt(block + 2 + j, 0, 255);
    codes.x ^= 0x80808080u, codes.y ^= 0x80808080u;
  } else if (format == Q4_K) {
    const u8* const block = row + k / 256 * 144;
    const u32 a = block[4 + run % 4], b = block[8 + run % 4], c = block[12 + run % 4];
    scale = halfAt(block) * (run < 4 ? a & 63 : (c & 15) | a >> 6 << 4);
    offset = -(halfAt(block + 2) * (run < 4 ? b & 63 : c >> 4 | b >> 6 << 4));
    codes = fieldsAt(block + 16 + run / 2 * 32 + j, run % 2 * 4, 15);
  } else {
    const u8* const block = row + k / 256 * 210;
    const uint2 tops = fieldsAt(block + 128 + run / 4 * 32 + j, run % 4 * 2, 3);
    scale = halfAt(block + 208) * (i8)block[192 + k % 256 / 16], middle = 32;
    codes = fieldsAt(block + run / 4 * 64 + run % 2 * 32 + j, run % 4 / 2 * 4, 15);
    codes.x |= tops.x << 4, codes.y |= tops.y << 4;
  }
  // A byte in the low bits of 2^23 is that much more, which saves a slow conversion.
#pragma unroll
  for (int i = 0; i < 8; ++i)
    w[i] = fmaf(scale, __uint_as_float(__byte_perm(i < 4 ? codes.x : codes.y, 0x4b000000u, 0x7650 + i % 4)) - (0x1p23f + middle), offset);
}
)";

std::string formatName(Quantization quantization, DType dtype) {
  return quantization == Quantization::none ? fmt::format("IN_{}", toString(dtype))
                                            : std::string(info(quantization).name);
}

bool claimStoredRows(Operand& rows, Quantization quantization) {
  if (!rows.isDense({0, 1}) || rows.alignment < 16) rows.require({0, 1});
  return rows.shape[1] < INT32_MAX / 512 &&
         (quantization != Quantization::none || (isDecoded(rows.dtype) && rows.shape[1] % 8 == 0));
}

bool claimDequantize(Call& call) {
  return isDecoded(call.outputs[0].dtype) && claimStoredRows(call.inputs[0], quantizationOf(call));
}

codegen::Routine generateDequantize(const Call& call) {
  constexpr int threads = 256;
  const Operand& y = call.outputs[0];
  codegen::Routine routine(call);
  routine.steps.push_back(
      {.body = fmt::format(R"(
const u64 number = (u64)BLOCK * THREADS + THREAD;
if (number >= {count}) return;
f32 w[8];
eight({format}, (const u8*)ARGUMENT(0) + number / {eights} * {pitch}, number % {eights} * 8, w);
struct __align__(16) Eight {{ {type} e[8]; }} result;
#pragma unroll
for (int i = 0; i < 8; ++i) result.e[i] = {narrowed};
((Eight*)ARGUMENT(1))[number] = result;
)",
                           fmt::arg("count", y.shape.count() / 8), fmt::arg("eights", y.shape[1] / 8),
                           fmt::arg("format", formatName(quantizationOf(call), call.inputs[0].dtype)),
                           fmt::arg("pitch", call.inputs[0].bytes() / y.shape[0]),
                           fmt::arg("type", toString(y.dtype)),
                           fmt::arg("narrowed", codegen::narrowed("w[i]", DType::f32, y.dtype))),
       .blocks = divideUp(y.shape.count() / 8, threads),
       .threads = threads,
       .functions = std::string(decodingFunctions)});
  return routine;
}

}  // namespace trestle::cuda
