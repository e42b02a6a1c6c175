// 4-bit weights to bfloat16, in registers. The build defines FORMAT as MXFP4, NVFP4 or INT4.
//
// A format is SCALE_SIZE, SCALE_BYTES, `Scales`, `load_scales` and `unpack`. The experts' kernel knows no more of it.

enum Format { MXFP4, NVFP4, INT4 };

constexpr int SCALE_SIZE = FORMAT == INT4 ? 2 : 1;    // in bytes
constexpr int SCALE_BYTES = FORMAT == MXFP4 ? 4 : 8;  // of 128 columns
constexpr int COLUMNS_PER_SCALE_BYTE = 128 / SCALE_BYTES;

// An FP4 code's bits, at the bottom of a bfloat16's exponent, are its value times 2 ** -126. Scales make up for 2 ** 94 of
// that, and the sums for the rest. So a weight is exact under any scale from 2 ** -93 to 2 ** 33, and not finite above.
constexpr u32 SCALE_GAIN = 0x6e806e80;
constexpr float UNPACKED_GAIN = 0x1p32f;

// An INT4 nibble n, in a bfloat16's lowest four bits, is n times 2 ** -133, and in the next four 16 times that. One fused
// multiply-add then gives (n - 8) * scale * 2 ** -32, rounded once, under any scale from 2 ** -93 to 2 ** 26.
constexpr u32 LOW_NIBBLE_GAIN = 0x72007200, HIGH_NIBBLE_GAIN = 0x70007000;  // 2 ** 101 and 2 ** 97
constexpr u32 OFFSET_GAIN = 0xb100b100;                                     // -8 * 2 ** -32

// For 32 columns, each value twice. In FP4 the two factors are for the first 16 and the last 16 columns, and in INT4 for
// the low and the high nibbles.
struct Scales {
  u32 first, second, offset;
};

DEVICE Scales load_scales(const u8* scales) {
  if (FORMAT == INT4) {
    const u32 scale = low_twice(*(const u16*)scales);
    return {mul_bf16(scale, LOW_NIBBLE_GAIN), mul_bf16(scale, HIGH_NIBBLE_GAIN), mul_bf16(scale, OFFSET_GAIN)};
  }
  if (FORMAT == NVFP4) {
    const float2 values = from_fp8(*(const u16*)scales);
    const u32 both = mul_bf16(to_bf16(values.x, values.y), SCALE_GAIN);
    return {low_twice(both), high_twice(both), 0};
  }
  const u32 power = mul_bf16(*scales * 0x00800080u, SCALE_GAIN);
  return {power, power, 0};
}

// The eight weights of word `j` of the 32 columns, as the pairs (0, 4), (1, 5), (2, 6) and (3, 7).
DEVICE uint4 unpack(u32 codes, const Scales& scales, int j) {
  if (FORMAT == INT4) {
    const auto low = [&](u32 bytes) { return fma_bf16(bytes & 0x000f000f, scales.first, scales.offset); };
    const auto high = [&](u32 bytes) { return fma_bf16(bytes & 0x00f000f0, scales.second, scales.offset); };
    return make_uint4(low(codes), high(codes), low(codes >> 8), high(codes >> 8));
  }
  constexpr u32 SIGNS = 0x88008800, VALUE = 0x81c081c0;
  const u32 scale = j < 2 ? scales.first : scales.second;
  // Each half gets two codes, four bits apart, whose signs have moved six bits away from their other bits.
  const u32 early = select_bits(SIGNS, codes << 8, codes << 2), late = select_bits(SIGNS, codes, codes >> 6);
  return make_uint4(mul_bf16(early << 4 & VALUE, scale), mul_bf16(early & VALUE, scale),
                    mul_bf16(late << 4 & VALUE, scale), mul_bf16(late & VALUE, scale));
}

// Eight activations, paired as `unpack` pairs their weights.
DEVICE uint4 paired(const uint4& x) {
  return make_uint4(__byte_perm(x.x, x.z, 0x5410), __byte_perm(x.x, x.z, 0x7632),
                    __byte_perm(x.y, x.w, 0x5410), __byte_perm(x.y, x.w, 0x7632));
}

// Of 128 columns, lane t of four holds the weights of 32t to 32t + 31. In a permuted row, the activations lie in the
// order in which the tensor cores then meet them: by word, by pair, by lane. This is the column that lies at a place.
DEVICE int permuted_column(int place) {
  const int word = place / 32 % 4, pair = place / 8 % 4, lane = place / 2 % 4;
  return place / 128 * 128 + 32 * lane + 8 * word + pair + 4 * (place % 2);
}
