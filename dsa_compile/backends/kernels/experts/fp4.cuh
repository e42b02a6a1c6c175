// 4-bit weights to bfloat16, in registers. The build defines NVFP4, which is 0 for MXFP4.
//
// A format is GROUP, SCALE_BYTES, UNPACKED_GAIN, `load_scales` and `unpack`. The experts' kernel knows no more of it.

constexpr int GROUP = NVFP4 ? 16 : 32;     // the columns that share a scale
constexpr int SCALE_BYTES = 128 / GROUP;  // of 128 columns

// A code's bits, at the bottom of a bfloat16's exponent, are its value times 2 ** -126. Scales make up for 2 ** 94 of
// that, and the sums for the rest. So a weight is exact under any scale from 2 ** -93 to 2 ** 33, and not finite above.
constexpr u32 SCALE_GAIN = 0x6e806e80;
constexpr float UNPACKED_GAIN = 0x1p32f;

// The scales of the first 16 and the last 16 of 32 columns, each twice.
DEVICE uint2 load_scales(const u8* scales) {
  if (NVFP4) {
    const float2 values = from_fp8(*(const u16*)scales);
    const u32 both = mul_bf16(to_bf16(values.x, values.y), SCALE_GAIN);
    return make_uint2(low_twice(both), high_twice(both));
  }
  const u32 power = mul_bf16(*scales * 0x00800080u, SCALE_GAIN);
  return make_uint2(power, power);
}

// The eight weights of a word, as the pairs (0, 4), (1, 5), (2, 6) and (3, 7).
DEVICE uint4 unpack(u32 codes, u32 scale) {
  constexpr u32 SIGNS = 0x88008800, VALUE = 0x81c081c0;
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
