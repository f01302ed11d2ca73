// The grids are those that were read from compiled programs, and the roundings between the steps are those
// that give the errors recorded on an M6. tests/device/test_emulator_silicon.py has them, and their source.
#include "emulator/tables.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <vector>

#include "host/fp16.h"

namespace ane_train::emulator {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// To 11 bits, with ties away from zero.
double to_half(double x) {
  int exponent = 0;
  std::frexp(x, &exponent);
  const double step = std::ldexp(1.0, std::max(exponent - 11, -24));
  return std::round(x / step) * step;
}

class Curve {
 public:
  Curve(double first, double step, double (*sample)(double)) : first_(first), step_(step) {
    for (int i = 0; i <= kSegments; ++i) knots_[i] = to_half(sample(first + i * step));
  }

  double operator()(double x) const {
    const double position = (x - first_) / step_;
    const int segment = std::clamp(int(position), 0, kSegments - 1);
    return knots_[segment] + (position - segment) * (knots_[segment + 1] - knots_[segment]);
  }

 private:
  static constexpr int kSegments = 32;
  double first_, step_;
  std::array<double, kSegments + 1> knots_;
};

double logistic(double x) { return 1 / (1 + std::exp(-x)); }

// Most of the error comes from the power, which is a half.
double table_exp(double x) {
  static const Curve curve(0, 1.0 / 32, [](double at) { return std::exp2(at); });
  const double power = to_half(std::clamp(x, -32.0, 32.0) * to_half(1 / std::log(2.0)));
  return std::ldexp(curve(power - std::floor(power)), int(std::floor(power)));
}

double table_inverse(double x) {
  static const Curve curve(0.5, 1.0 / 64, [](double at) { return 1 / at; });
  if (x == 0 || std::isinf(x)) return 1 / x;
  int exponent = 0;
  const double mantissa = std::frexp(std::abs(x), &exponent);
  return std::copysign(std::ldexp(curve(mantissa), -exponent), x);
}

double table_log(double x) {
  static const Curve curve(0.5, 1.0 / 64, [](double at) { return std::log2(at); });
  const double ln2 = to_half(std::log(2.0));
  if (x == 0) return -65536 * ln2;
  if (x < 0 || std::isinf(x)) return std::log(x);
  int exponent = 0;
  const double mantissa = std::frexp(x, &exponent);
  return to_half(to_half(curve(mantissa)) + exponent) * ln2;
}

// The curve spans two octaves, so that the exponent which is left over is even.
template <int sign>
double table_root(double x) {
  static const Curve curve(0.5, 1.0 / 16, [](double at) { return std::pow(at, 0.5 * sign); });
  if (x <= 0 || std::isinf(x)) return x < 0 ? 0 : std::pow(x, 0.5 * sign);
  int exponent = 0;
  std::frexp(x, &exponent);
  const int even = exponent & ~1;
  return std::ldexp(curve(std::ldexp(x, -even)), sign * even / 2);
}

double table_tanh(double x) {
  static const Curve curve(0, 1.0 / 8, [](double at) { return std::tanh(at); });
  return std::copysign(std::abs(x) < 4 ? curve(std::abs(x)) : 1, x);
}

// One more line at each end leads to 0 and to 1.
double table_sigmoid(double x) {
  static const Curve curve(-8, 0.5, logistic);
  constexpr double kZeroAt = -9.9375, kOneAt = 8.3203125;
  if (x < -8) return curve(-8) * std::max(0.0, (x - kZeroAt) / (-8 - kZeroAt));
  if (x > 8) return 1 - (1 - curve(8)) * std::max(0.0, (kOneAt - x) / (kOneAt - 8));
  return curve(x);
}

// The hardware's knots are fitted. Those at 0 and 0.5 are published, and samples stand in for the others.
double table_silu(double x) {
  static const Curve curve(-8, 0.5, [](double at) {
    return at == 0 ? -0.0017 : at == 0.5 ? 0.2963 : at * logistic(at);
  });
  return std::abs(x) <= 8 ? curve(x) : std::max(x, 0.0);
}

template <double (*function)(double)>
const float* tabulated() {
  static const std::vector<float> results = [] {
    std::vector<float> values(1 << 16);
    for (std::size_t bits = 0; bits < values.size(); ++bits) {
      const double x = half_to_float(Half(bits));
      values[bits] = float(function(std::isnan(x) ? kInfinity : x + 0.0));
    }
    return values;
  }();
  return results.data();
}

}  // namespace

const float* results_of(Table table) {
  switch (table) {
    case Table::exp: return tabulated<table_exp>();
    case Table::inverse: return tabulated<table_inverse>();
    case Table::log: return tabulated<table_log>();
    case Table::sqrt: return tabulated<table_root<1>>();
    case Table::rsqrt: return tabulated<table_root<-1>>();
    case Table::tanh: return tabulated<table_tanh>();
    case Table::sigmoid: return tabulated<table_sigmoid>();
    case Table::silu: break;
  }
  return tabulated<table_silu>();
}

}  // namespace ane_train::emulator
