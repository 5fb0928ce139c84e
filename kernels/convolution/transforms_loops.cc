#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "convolution/transforms.h"

namespace tfbuild::convolution::winograd {
namespace {

using simd::Floats;

constexpr int kMostPairs = (kMostPoints - 2) / 2;
constexpr int kMostValues = 7;

// The points are zero, pairs +a and -a, and infinity, in that order. A pair shares its even and odd terms, which
// halves the arithmetic. These values of a minimise ErrorGrowth among multiples of 1/16: for F(4, 3) it is 2.7,
// where the usual 1 and 2 give 5.6.
constexpr double kPairs[kMostPairs][kMostPairs] = {
    {1}, {0.6875, 1.5}, {0.5625, 1, 1.75}, {0.4375, 0.8125, 1.25, 2.125}, {0.375, 0.6875, 1, 1.375, 2.625}};

struct Coefficients {
  int pairs;
  double powers[kMostPairs][kMostValues];
  // Polynomials in x * x, lowest term first: the product of (x * x - a * a) over all pairs, and over all but one.
  double all[kMostPairs + 1];
  double others[kMostPairs][kMostPairs + 1];
  // Interpolation's divisors, as reciprocals. Evaluate applies them, as it runs on the smaller operand.
  double zero_scale, pair_scale[kMostPairs];
};

constexpr void MultiplyOut(const double* points, int pairs, int skipped, double* product) {
  product[0] = 1;
  for (int pair = 0; pair < pairs; ++pair) {
    if (pair == skipped) continue;
    const double square = points[pair] * points[pair];
    for (int term = kMostPairs; term > 0; --term) product[term] = product[term - 1] - square * product[term];
    product[0] *= -square;
  }
}

constexpr Coefficients CoefficientsOf(Index points) {
  Coefficients result{};
  result.pairs = static_cast<int>(points - 2) / 2;
  const double* const values = kPairs[result.pairs - 1];
  MultiplyOut(values, result.pairs, -1, result.all);
  result.zero_scale = 1 / result.all[0];
  for (int pair = 0; pair < result.pairs; ++pair) {
    MultiplyOut(values, result.pairs, pair, result.others[pair]);
    const double square = values[pair] * values[pair];
    double divisor = 2 * square;
    for (int other = 0; other < result.pairs; ++other) {
      if (other != pair) divisor *= square - values[other] * values[other];
    }
    result.pair_scale[pair] = 1 / divisor;
    result.powers[pair][0] = 1;
    for (int power = 1; power < kMostValues; ++power) {
      result.powers[pair][power] = result.powers[pair][power - 1] * values[pair];
    }
  }
  return result;
}

// Every factor is a constant once the loops are unrolled.
TFBUILD_ALWAYS_INLINE Floats AddScaled(Floats sum, double factor, Floats value) {
  if (factor == 1) return sum + value;
  if (factor == -1) return sum - value;
  return simd::MultiplyAdd(simd::Broadcast(static_cast<float>(factor)), value, sum);
}

// The sum of polynomial[term] * values[2 * term]. The highest coefficient is 1.
TFBUILD_ALWAYS_INLINE Floats EveryOther(const double* polynomial, int degree, const Floats* values) {
  Floats sum = values[2 * degree];
  TFBUILD_UNROLL
  for (int term = degree - 1; term >= 0; --term) sum = AddScaled(sum, polynomial[term], values[2 * term]);
  return sum;
}

template <int kPoints>
struct SpreadLine {
  static constexpr int kIn = kPoints, kOut = kPoints;
  static constexpr Coefficients k = CoefficientsOf(kPoints);

  static TFBUILD_ALWAYS_INLINE void Apply(const Floats* in, Floats* out) {
    out[0] = EveryOther(k.all, k.pairs, in);
    TFBUILD_UNROLL
    for (int pair = 0; pair < k.pairs; ++pair) {
      const Floats even = EveryOther(k.others[pair], k.pairs - 1, in + 2);
      const Floats odd = EveryOther(k.others[pair], k.pairs - 1, in + 1);
      out[1 + 2 * pair] = AddScaled(even, k.powers[pair][1], odd);
      out[2 + 2 * pair] = AddScaled(even, -k.powers[pair][1], odd);
    }
    out[kPoints - 1] = EveryOther(k.all, k.pairs, in + 1);
  }
};

template <int kPoints, int kValues>
struct EvaluateLine {
  static constexpr int kIn = kValues, kOut = kPoints;
  static constexpr Coefficients k = CoefficientsOf(kPoints);

  static TFBUILD_ALWAYS_INLINE void Apply(const Floats* in, Floats* out) {
    out[0] = in[0] * static_cast<float>(k.zero_scale);
    TFBUILD_UNROLL
    for (int pair = 0; pair < k.pairs; ++pair) {
      Floats halves[2];  // The even terms and the odd ones.
      TFBUILD_UNROLL
      for (int term = 0; term < kValues; ++term) {
        const double factor = k.pair_scale[pair] * k.powers[pair][term];
        halves[term % 2] =
            term < 2 ? in[term] * static_cast<float>(factor) : AddScaled(halves[term % 2], factor, in[term]);
      }
      out[1 + 2 * pair] = halves[0] + halves[1];
      out[2 + 2 * pair] = halves[0] - halves[1];
    }
    out[kPoints - 1] = in[kValues - 1];
  }
};

template <int kPoints, int kValues>
struct CollectLine {
  static constexpr int kIn = kPoints, kOut = kValues;
  static constexpr Coefficients k = CoefficientsOf(kPoints);

  static TFBUILD_ALWAYS_INLINE void Apply(const Floats* in, Floats* out) {
    TFBUILD_UNROLL
    for (int pair = 0; pair < k.pairs; ++pair) {
      const Floats halves[2] = {in[1 + 2 * pair] + in[2 + 2 * pair], in[1 + 2 * pair] - in[2 + 2 * pair]};
      TFBUILD_UNROLL
      for (int term = 0; term < kValues; ++term) {
        const double factor = k.powers[pair][term];
        out[term] =
            pair == 0 ? halves[term % 2] * static_cast<float>(factor) : AddScaled(out[term], factor, halves[term % 2]);
      }
    }
    out[0] += in[0];
    out[kValues - 1] += in[kPoints - 1];
  }
};

template <class Line>
void TransformLines(const float* in, Index in_stride, Index in_line, float* out, Index out_stride, Index out_line,
                    Index lines, Index channels) {
  for (Index line = 0; line < lines; ++line, in += in_line, out += out_line) {
    for (Index channel = 0; channel < channels; channel += simd::kLanes) {
      Floats before[Line::kIn], after[Line::kOut];
      TFBUILD_UNROLL
      for (int i = 0; i < Line::kIn; ++i) before[i] = simd::Load(in + i * in_stride + channel);
      Line::Apply(before, after);
      TFBUILD_UNROLL
      for (int i = 0; i < Line::kOut; ++i) simd::Store(out + i * out_stride + channel, after[i]);
    }
  }
}

struct Loops {
  Index points, values;
  Transform::Step::Loop spread, evaluate, collect;
};

template <int kPoints, int kValues>
constexpr Loops LoopsOf() {
  return {kPoints, kValues, TransformLines<SpreadLine<kPoints>>, TransformLines<EvaluateLine<kPoints, kValues>>,
          TransformLines<CollectLine<kPoints, kValues>>};
}

constexpr Loops kLoops[] = {
    {1, 1, nullptr, nullptr, nullptr},
    LoopsOf<4, 2>(),
    LoopsOf<4, 3>(),
    LoopsOf<6, 2>(),
    LoopsOf<6, 3>(),
    LoopsOf<6, 4>(),
    LoopsOf<6, 5>(),
    LoopsOf<8, 2>(),
    LoopsOf<8, 3>(),
    LoopsOf<8, 4>(),
    LoopsOf<8, 5>(),
    LoopsOf<8, 6>(),
    LoopsOf<8, 7>(),
    LoopsOf<10, 4>(),
    LoopsOf<10, 5>(),
    LoopsOf<10, 6>(),
    LoopsOf<10, 7>(),
    LoopsOf<12, 6>(),
    LoopsOf<12, 7>(),
};

const Loops* Find(Index points, Index values) {
  for (const Loops& loops : kLoops) {
    if (loops.points == points && loops.values == values) return &loops;
  }
  return nullptr;
}

// Spread depends on the points alone, so any row with that many will do.
Transform::Step SpreadStep(Index points) { return {Find(points, (points + 1) / 2)->spread, points, points}; }

double SumOfSquares(const double* values, Index count) {
  double sum = 0;
  for (Index i = 0; i < count; ++i) sum += values[i] * values[i];
  return sum;
}

// The errors of the products are taken as independent, each in proportion to the size of its factors.
double ComputeErrorGrowth(Algorithm algorithm) {
  const Coefficients k = CoefficientsOf(algorithm.Points());
  const double at_infinity = SumOfSquares(k.all, k.pairs + 1), at_zero = at_infinity * k.zero_scale * k.zero_scale;
  double worst = 0;
  for (Index output = 0; output < algorithm.outputs; ++output) {
    double variance = 0;
    if (output == 0) variance += at_zero;
    if (output == algorithm.outputs - 1) variance += at_infinity;
    for (int pair = 0; pair < k.pairs; ++pair) {
      const double* const powers = k.powers[pair];
      const double spread = SumOfSquares(k.others[pair], k.pairs) * (1 + powers[2]);
      const double evaluated = SumOfSquares(powers, algorithm.taps) * k.pair_scale[pair] * k.pair_scale[pair];
      variance += 2 * powers[output] * powers[output] * spread * evaluated;
    }
    worst = std::max(worst, variance);
  }
  return std::sqrt(worst / algorithm.taps);
}

}  // namespace

bool Exists(Algorithm algorithm) {
  return Find(algorithm.Points(), algorithm.outputs) && Find(algorithm.Points(), algorithm.taps);
}

double ErrorGrowth(Algorithm algorithm) {
  static const auto table = [] {
    std::array<std::array<double, kMostValues + 1>, kMostValues + 1> growths{};
    for (const Loops& loops : kLoops) {
      const Algorithm known = {loops.values, loops.points + 1 - loops.values};
      growths[known.outputs][known.taps] = loops.points == 1 ? 1 : ComputeErrorGrowth(known);
    }
    return growths;
  }();
  return table[algorithm.outputs][algorithm.taps];
}

Transform Transform::Spread(Index points_y, Index points_x) { return {SpreadStep(points_y), SpreadStep(points_x)}; }

Transform Transform::Evaluate(Index values_y, Index values_x, Index points_y, Index points_x) {
  return {{Find(points_y, values_y)->evaluate, values_y, points_y},
          {Find(points_x, values_x)->evaluate, values_x, points_x}};
}

Transform Transform::Collect(Index points_y, Index points_x, Index values_y, Index values_x) {
  return {{Find(points_y, values_y)->collect, points_y, values_y},
          {Find(points_x, values_x)->collect, points_x, values_x}};
}

}  // namespace tfbuild::convolution::winograd
