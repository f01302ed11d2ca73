// The loops of matmul for an accumulator of 32 bits, 16 of them behind the point. Included after tiles.h.
//
// Each product is rounded to a whole number of steps, with ties away from zero, or dropped if the exponents
// of its operands add up to less than -16. A tile's sums are integers. A second tile behind them holds an
// infinity for each sum that has overflowed, and otherwise 0.

using Words = std::uint32_t __attribute__((vector_size(sizeof(Ints))));

constexpr Index kTileFloats = kTileRows * kTileColumns;
constexpr std::int32_t kSignBit = std::numeric_limits<std::int32_t>::min(), kExponentBits = 0x7f800000;

// The multiplier knows no infinity or NaN: to it their exponent is just the next one, 16.
ANE_TRAIN_INLINE Floats as_factor(Floats x) {
  const Ints size = Ints(magnitude(x)), quiet = (size > kExponentBits) & 0x00400000;
  const Ints ordinary = (Ints(x) & ~kExponentBits) | quiet | Ints(splat(0x1p16f));
  return size >= kExponentBits ? Floats(ordinary) : x;
}

ANE_TRAIN_INLINE Floats with_sign_of(Floats x, float size) {
  return Floats((Ints(x) & kSignBit) | Ints(splat(size)));
}

// Rewrites a left panel in steps of the accumulator. Two more planes get the half step that rounds each
// factor's products, and the least magnitude of a right factor whose product is kept.
void prepare_fixed(float* panel, Index depth) {
  for (Index i = 0; i < depth * kTileRows; i += kLanes) {
    const Floats factor = as_factor(read(panel + i));
    const Floats power = greater(Floats(Ints(factor) & kExponentBits), splat(0x1p-14f));
    const Floats least = Floats(Ints(splat(0x1p-16f)) - Ints(power) + Ints(splat(1.0f)));
    write(panel + i, factor * 0x1p16f);
    write(panel + i + kLeftPlaneFloats, with_sign_of(factor, 0.5f));
    // A subnormal right factor has the exponent -14 too.
    write(panel + i + 2 * kLeftPlaneFloats, keep_where(least > 0x1p-14f, least));
  }
}

// The right factor's sign is applied last: flipping a term's bits gives its negative less one, and those
// ones are counted once for all rows.
void multiply_fixed(const Tile& tile, const Arithmetic&) {
  if (tile.first) std::fill_n(tile.sums, 2 * kTileFloats, 0.0f);
  for (Index column = 0; column < kTileColumns; column += kLanes) {
    const float* left = tile.left;
    const float* right = tile.right + column;
    Ints sums[kTileRows] = {}, owed = {};
    for (Index steps = tile.depth; steps > 0; --steps, left += kTileRows, right += kTileColumns) {
      const Floats size = magnitude(read(right));
      const Ints flip = Ints(read(right)) >> 31;
      owed -= flip;
#pragma GCC unroll 8
      for (Index row = 0; row < kTileRows; ++row) {
        const Floats product = splat(left[row]) * size + splat(left[row + kLeftPlaneFloats]);
        const Ints kept = size >= splat(left[row + 2 * kLeftPlaneFloats]);
        sums[row] += (__builtin_convertvector(product, Ints) & kept) ^ flip;
      }
    }
#pragma GCC unroll 8
    for (Index row = 0; row < kTileRows; ++row) {
      float* const stored = tile.sums + row * kTileColumns + column;
      write(stored, Floats(Ints(read(stored)) + (sums[row] + owed)));
    }
  }
}

// The integers wrap around, so a sum has overflowed when it ends far from where floats would put it.
ANE_TRAIN_INLINE void add_guarded(Floats product, Ints& sum, Floats& overflow) {
  const Floats term = greater(lesser(product, splat(0x1.4p32f)), splat(-0x1.4p32f));
  const Floats turn = keep_where((term >= 0x1p31f) | (term < -0x1p31f), with_sign_of(term, 0x1p32f));
  const Floats estimate = __builtin_convertvector(sum, Floats) + term;
  sum = Ints(Words(sum) + Words(__builtin_convertvector(term - turn, Ints)));
  const Ints wrapped =
      (magnitude(estimate - __builtin_convertvector(sum, Floats)) > 0x1p30f) | (sum == kSignBit);
  overflow += keep_where(wrapped & (overflow == 0.0f), infinity_like(estimate));
}

void multiply_fixed_guarded(const Tile& tile, const Arithmetic&) {
  if (tile.first) std::fill_n(tile.sums, 2 * kTileFloats, 0.0f);
  for (Index column = 0; column < kTileColumns; column += kLanes) {
    const float* left = tile.left;
    const float* right = tile.right + column;
    for (Index steps = tile.depth; steps > 0; --steps, left += kTileRows, right += kTileColumns) {
      const Floats factor = as_factor(read(right)), size = magnitude(factor);
#pragma GCC unroll 8
      for (Index row = 0; row < kTileRows; ++row) {
        const Floats unsigned_product = splat(left[row]) * size + splat(left[row + kLeftPlaneFloats]);
        const Floats product = Floats(Ints(unsigned_product) ^ (Ints(factor) & kSignBit));
        float* const stored = tile.sums + row * kTileColumns + column;
        Ints sum = Ints(read(stored));
        Floats overflow = read(stored + kTileFloats);
        add_guarded(keep_where(size >= splat(left[row + 2 * kLeftPlaneFloats]), product), sum, overflow);
        write(stored, Floats(sum));
        write(stored + kTileFloats, overflow);
      }
    }
  }
}

// A float holds 24 bits. Dropping the others, rather than rounding them, cannot turn a near tie into a tie.
void finish_fixed_tile(float* sums, const Patch& to, const Arithmetic& arithmetic) {
  for (Index i = 0; i < kTileFloats; i += kLanes) {
    const Ints sum = Ints(read(sums + i)), negative = sum >> 31;
    const Ints size = Ints(Words(sum ^ negative) - Words(negative));
    const Floats cut = __builtin_convertvector(size >= (1 << 24) ? size & ~0xff : size, Floats);
    write(sums + i, Floats(Ints(cut * 0x1p-16f) | (sum & kSignBit)) + read(sums + i + kTileFloats));
  }
  finish_tile(sums, to, arithmetic);
}
