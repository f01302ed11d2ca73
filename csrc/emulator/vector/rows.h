// Loads, stores and element-wise loops. An instruction set includes this inside its own namespace, after it
// has defined kLanes, Floats, Ints, splat, lesser, greater, widen, narrow and nearest_half.

// Through memcpy, g++ would move a tile's sums by way of the stack.
struct __attribute__((packed, may_alias)) Unaligned {
  Floats floats;
};

ANE_TRAIN_INLINE Floats read(const float* from) { return reinterpret_cast<const Unaligned*>(from)->floats; }

ANE_TRAIN_INLINE void write(float* to, Floats value) { reinterpret_cast<Unaligned*>(to)->floats = value; }

ANE_TRAIN_INLINE Floats magnitude(Floats x) { return Floats(Ints(x) & 0x7fffffff); }

ANE_TRAIN_INLINE Floats keep_where(Ints mask, Floats x) { return Floats(Ints(x) & mask); }

ANE_TRAIN_INLINE Floats infinity_like(Floats x) { return Floats((Ints(x) & ~0x7fffffff) | 0x7f800000); }

ANE_TRAIN_INLINE Floats as_input(Floats x) { return lesser(x, splat(kInfinity)) + 0.0f; }

// Makes IEEE's conversion round as the hardware does. The comparison turns NaN, and what would become -0,
// into 0. Setting a float's last bit moves an exact tie away from zero and changes no other rounding; the
// clamp keeps that bit from turning an infinity into a NaN.
ANE_TRAIN_INLINE Floats ready_to_narrow(Floats x) {
  const Floats finite = greater(lesser(x, splat(65536.0f)), splat(-65536.0f));
  return keep_where(magnitude(x) >= 0x1p-25f, Floats(Ints(finite) | 1));
}

ANE_TRAIN_INLINE Floats rounded(Floats x) { return nearest_half(ready_to_narrow(x)); }

// Accurate to 2e-7 between the clamps, outside which fp16 has only 0 and infinity.
ANE_TRAIN_INLINE Floats exponential(Floats x) {
  constexpr float kIntegerMaker = 0x1.8p23f;
  x = greater(lesser(x, splat(12.0f)), splat(-40.0f));
  const Floats shifted = x * 1.44269504f + kIntegerMaker;
  const Floats power = shifted - kIntegerMaker;
  const Floats r = x - power * 0.693359375f + power * 2.12194440e-4f;
  Floats series = r * 1.3948581e-3f + 8.3751264e-3f;
  series = series * r + 4.1666218e-2f;
  series = series * r + 1.6666415e-1f;
  series = series * r + 0.5f;
  series = series * r + 1.0f;
  series = series * r + 1.0f;
  return Floats(Ints(series) + ((Ints(shifted) - Ints(splat(kIntegerMaker))) * (1 << 23)));
}

void load_halves(const Half* from, Index stride, float* to, Index count) {
  Index done = 0;
  if (stride == 1) {
    for (; done + kLanes <= count; done += kLanes) write(to + done, as_input(widen(from + done)));
  }
  for (; done < count; done += kLanes) {
    Half gathered[kLanes] = {};
    for (Index i = 0; i < std::min(kLanes, count - done); ++i) gathered[i] = from[(done + i) * stride];
    write(to + done, as_input(widen(gathered)));
  }
}

template <class Stored>
void load_numbers(const Stored* from, Index stride, float* to, Index count) {
  for (Index i = 0; i < count; ++i) to[i] = from[i * stride];
  for (Index i = 0; i < count; i += kLanes) write(to + i, as_input(read(to + i)));
}

void load(const Patch& from, float* to) {
  const bool repeated = from.column_stride == 0;
  const Index count = repeated ? 1 : from.columns;
  for (Index row = 0; row < from.rows; ++row, to += from.columns) {
    const Index start = row * from.row_stride;
    switch (from.element) {
      case Element::fp16:
        load_halves(static_cast<const Half*>(from.data) + start, from.column_stride, to, count);
        break;
      case Element::fp32:
        load_numbers(static_cast<const float*>(from.data) + start, from.column_stride, to, count);
        break;
      case Element::int8:
        load_numbers(static_cast<const std::int8_t*>(from.data) + start, from.column_stride, to, count);
        break;
    }
    if (repeated) {
      const Floats value = splat(to[0]);
      for (Index i = 0; i < from.columns; i += kLanes) write(to + i, value);
    }
  }
}

ANE_TRAIN_INLINE void store_halves(const float* from, Half* to, Index stride, Index count) {
  Index done = 0;
  if (stride == 1) {
    for (; done + kLanes <= count; done += kLanes) narrow(read(from + done), to + done);
  }
  for (; done < count; done += kLanes) {
    Half narrowed[kLanes];
    narrow(read(from + done), narrowed);
    for (Index i = 0; i < std::min(kLanes, count - done); ++i) to[(done + i) * stride] = narrowed[i];
  }
}

void store(const float* from, const Patch& to) {
  const Index count = to.columns, stride = to.column_stride;
  for (Index row = 0; row < to.rows; ++row, from += count) {
    const Index start = row * to.row_stride;
    switch (to.element) {
      case Element::fp16: store_halves(from, static_cast<Half*>(to.data) + start, stride, count); break;
      case Element::fp32:
        for (Index i = 0; i < count; ++i) static_cast<float*>(to.data)[start + i * stride] = from[i];
        break;
      case Element::int8:
        for (Index i = 0; i < count; ++i) {
          static_cast<std::int8_t*>(to.data)[start + i * stride] =
              std::int8_t(std::clamp(from[i], -128.0f, 127.0f));
        }
        break;
    }
  }
}

template <Opcode opcode>
ANE_TRAIN_INLINE float compute_scalar(float a, float b) {
  constexpr float kLogOfZero = -45440.0f;
  switch (opcode) {
    case Opcode::pow: return std::pow(a, b);
    case Opcode::sqrt: return std::sqrt(a);
    case Opcode::tanh: return std::tanh(a);
    case Opcode::rsqrt: return 1 / std::sqrt(a + b);
    case Opcode::log: return a + b == 0 ? kLogOfZero : std::log(a + b);
    default: return std::clamp(std::round(a), -128.0f, 127.0f);
  }
}

template <Opcode opcode>
ANE_TRAIN_INLINE Floats compute(Floats a, Floats b, Floats c) {
  switch (opcode) {
    case Opcode::add: return a + b;
    case Opcode::sub: return a - b;
    case Opcode::mul: return a * b;
    case Opcode::real_div: return a / b;
    case Opcode::maximum: return greater(a, b);
    case Opcode::minimum: return lesser(a, b);
    case Opcode::less: return keep_where(a < b, splat(1.0f));
    case Opcode::less_equal: return keep_where(a <= b, splat(1.0f));
    case Opcode::equal: return keep_where(a == b, splat(1.0f));
    case Opcode::not_equal: return keep_where(a != b, splat(1.0f));
    case Opcode::select: return a != 0.0f ? b : c;
    case Opcode::exp: return exponential(a);
    case Opcode::inverse: return 1.0f / (a + b);
    case Opcode::round: return a;
    case Opcode::dequantize: return nearest_half((a - b) * c);
    case Opcode::overflow_beyond: return magnitude(a) > b ? infinity_like(a) : a;
    default:
      for (Index lane = 0; lane < kLanes; ++lane) a[lane] = compute_scalar<opcode>(a[lane], b[lane]);
      return a;
  }
}

template <Opcode opcode>
void apply_each(const float* a, const float* b, const float* c, float* result, Index count) {
  for (Index i = 0; i < count; i += kLanes) {
    write(result + i, rounded(compute<opcode>(read(a + i), read(b + i), read(c + i))));
  }
}

void look_up(Table table, const float* a, float* result, Index count) {
  const float* const results = results_of(table);
  for (Index i = 0; i < count; i += kLanes) {
    Half bits[kLanes];
    narrow(read(a + i), bits);
    Floats found = {};
#pragma GCC unroll 16
    for (Index lane = 0; lane < kLanes; ++lane) found[lane] = results[bits[lane]];
    write(result + i, rounded(found));
  }
}

void apply(Opcode opcode, const float* a, const float* b, const float* c, float* result, Index count) {
#define CASE(name) \
  case Opcode::name: return apply_each<Opcode::name>(a, b, c, result, count)
#define TABLE(name) \
  case Opcode::table_##name: return look_up(Table::name, a, result, count)
  switch (opcode) {
    CASE(add);
    CASE(sub);
    CASE(mul);
    CASE(real_div);
    CASE(maximum);
    CASE(minimum);
    CASE(pow);
    CASE(less);
    CASE(less_equal);
    CASE(equal);
    CASE(not_equal);
    CASE(select);
    CASE(exp);
    CASE(sqrt);
    CASE(tanh);
    CASE(rsqrt);
    CASE(log);
    CASE(inverse);
    CASE(round);
    TABLE(exp);
    TABLE(inverse);
    TABLE(log);
    TABLE(sqrt);
    TABLE(rsqrt);
    TABLE(tanh);
    TABLE(sigmoid);
    TABLE(silu);
    CASE(quantize);
    CASE(dequantize);
    CASE(overflow_beyond);
  }
#undef CASE
#undef TABLE
}

void scale(float* values, float factor, Index count) {
  for (Index i = 0; i < count; i += kLanes) write(values + i, rounded(read(values + i) * factor));
}

float largest(float* values, Index count) {
  Floats best = splat(-kInfinity);
  write(values + count, best);
  for (Index i = 0; i < count; i += kLanes) best = greater(best, read(values + i));
  float result = best[0];
  for (Index lane = 1; lane < kLanes; ++lane) result = std::max(result, float(best[lane]));
  return result;
}

// The order of the additions is the same for every vector width.
double total(float* values, Index count) {
  double sums[kSlack] = {};
  std::fill_n(values + count, kSlack, 0.0f);
  for (Index i = 0; i < count; i += kSlack) {
    for (Index lane = 0; lane < kSlack; ++lane) sums[lane] += values[i + lane];
  }
  for (Index half = kSlack / 2; half > 0; half /= 2) {
    for (Index lane = 0; lane < half; ++lane) sums[lane] += sums[lane + half];
  }
  return sums[0];
}

void exp_of_difference(float* values, float largest, Index count) {
  for (Index i = 0; i < count; i += kLanes) {
    const Floats difference = read(values + i) - largest;
    write(values + i, exponential(keep_where(difference == difference, difference)));
  }
}
