// Seeded random convolutions and their gradients against plain loops in double precision.
#include "convolution/convolution.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "runtime/testing.h"

namespace tfbuild::convolution {
namespace {

using Values = std::vector<float>;
using Exact = std::vector<double>;

constexpr double kPromisedEpsilons = 128;
constexpr float kUnwritten = std::numeric_limits<float>::quiet_NaN();

std::mt19937 generator(1);

Index Between(Index low, Index high) { return low + generator() % (high - low + 1); }

Values RandomValues(Index count) {
  Values values(count);
  for (float& value : values) value = std::uniform_real_distribution<float>(-1, 1)(generator);
  return values;
}

Axis RandomAxis(bool is_plain, Index most_input) {
  for (;;) {
    Axis axis = {Between(1, most_input), 0, Between(1, 7), 1, 1, 0};
    if (!is_plain) {
      axis.stride = Between(1, 3);
      axis.dilation = Between(1, 2);
    }
    axis.padding = Between(0, axis.taps);
    const Index room = axis.input + axis.padding + Between(0, axis.taps) - (axis.taps - 1) * axis.dilation - 1;
    axis.output = room / axis.stride + 1;
    if (room >= 0) return axis;
  }
}

struct Problem {
  Shape shape;
  Values input, filter, gradient;

  explicit Problem(const Shape& s)
      : shape(s),
        input(RandomValues(s.batch * s.y.input * s.x.input * s.in_channels)),
        filter(RandomValues(s.y.taps * s.x.taps * s.in_channels * s.out_channels)),
        gradient(RandomValues(s.batch * s.y.output * s.x.output * s.out_channels)) {}
};

template <class Numbers>
struct Results {
  Numbers output, input_gradient, filter_gradient;

  Results(const Problem& problem, float fill)
      : output(problem.gradient.size(), fill),
        input_gradient(problem.input.size(), fill),
        filter_gradient(problem.filter.size(), fill) {}
};

Results<Exact> Reference(const Problem& problem) {
  const Shape& s = problem.shape;
  Results<Exact> exact(problem, 0);
  for (Index pixel = 0; pixel < s.batch * s.y.output * s.x.output; ++pixel) {
    for (Index tap = 0; tap < s.y.taps * s.x.taps; ++tap) {
      const Index y = pixel / s.x.output % s.y.output * s.y.stride + tap / s.x.taps * s.y.dilation - s.y.padding;
      const Index x = pixel % s.x.output * s.x.stride + tap % s.x.taps * s.x.dilation - s.x.padding;
      if (y < 0 || y >= s.y.input || x < 0 || x >= s.x.input) continue;
      for (Index from = 0; from < s.in_channels; ++from) {
        const Index in = ((pixel / s.x.output / s.y.output * s.y.input + y) * s.x.input + x) * s.in_channels + from;
        for (Index to = 0; to < s.out_channels; ++to) {
          const Index out = pixel * s.out_channels + to, weight = (tap * s.in_channels + from) * s.out_channels + to;
          exact.output[out] += double{problem.input[in]} * problem.filter[weight];
          exact.input_gradient[in] += double{problem.gradient[out]} * problem.filter[weight];
          exact.filter_gradient[weight] += double{problem.input[in]} * problem.gradient[out];
        }
      }
    }
  }
  return exact;
}

Results<Values> Compute(const Problem& p, Winograd winograd, int threads) {
  ThreadWorkers workers(threads);
  Results<Values> r(p, kUnwritten);
  EXPECT(Forward(p.shape, p.input.data(), p.filter.data(), r.output.data(), {}, winograd, nullptr, workers));
  EXPECT(InputGradient(p.shape, p.gradient.data(), p.filter.data(), r.input_gradient.data(), winograd, workers));
  EXPECT(FilterGradient(p.shape, p.input.data(), p.gradient.data(), r.filter_gradient.data(), winograd, workers));
  return r;
}

bool IsWithin(double epsilons, const Values& actual, const Exact& exact) {
  double largest = 1;
  for (const double value : exact) largest = std::max(largest, std::abs(value));
  const double allowed = epsilons * std::numeric_limits<float>::epsilon() * largest;
  return std::equal(actual.begin(), actual.end(), exact.begin(),
                    [&](float a, double e) { return std::abs(a - e) <= allowed; });
}

void ExpectWithin(double epsilons, const Results<Values>& actual, const Results<Exact>& exact) {
  EXPECT(IsWithin(epsilons, actual.output, exact.output));
  EXPECT(IsWithin(epsilons, actual.input_gradient, exact.input_gradient));
  EXPECT(IsWithin(epsilons, actual.filter_gradient, exact.filter_gradient));
}

// Each pair of taps and stride, with sides from one to several tiles.
void TestEveryAlgorithm(int threads) {
  for (Index taps = 2; taps <= 7; ++taps) {
    for (Index side = 2; side <= 14; ++side) {
      const Index stride = taps == 3 ? side % 2 + 1 : 1;
      const Axis across = {side * stride, side, taps, stride, 1, taps / 2};
      const Axis down = taps <= 3 ? across : Axis{3, 3, 1, 1, 1, 0};
      const Problem problem({2, 9, 9, down, across});
      ExpectWithin(kPromisedEpsilons, Compute(problem, Winograd::kWherePossible, threads), Reference(problem));
    }
  }
}

void TestRandomShapes(int threads) {
  for (int trial = 0; trial < 60; ++trial) {
    const bool is_plain = trial % 2 == 0;
    const Problem problem(
        {Between(1, 2), Between(1, 20), Between(1, 20), RandomAxis(is_plain, 11), RandomAxis(is_plain, 11)});
    const Results<Exact> exact = Reference(problem);
    ExpectWithin(16, Compute(problem, Winograd::kOff, threads), exact);
    ExpectWithin(kPromisedEpsilons, Compute(problem, Winograd::kWherePossible, threads), exact);
  }
}

// These are large enough for several blocks of channels, groups of terms, slabs of tiles and threads.
void TestThreadsChangeNoBit(int threads) {
  const Axis one = {1, 1, 1, 1, 1, 0};
  const Shape shapes[] = {{2, 8, 17, {41, 41, 3, 1, 1, 1}, {50, 50, 3, 1, 1, 1}},
                          {1, 270, 70, one, {23, 23, 7, 1, 1, 3}},
                          {1, 72, 16, {60, 60, 1, 1, 1, 0}, {40, 40, 1, 1, 1, 0}}};
  for (const Shape& shape : shapes) {
    const Problem problem(shape);
    const Results<Exact> exact = Reference(problem);
    for (const Winograd winograd : {Winograd::kOff, Winograd::kWherePossible}) {
      const Results<Values> alone = Compute(problem, winograd, 1), together = Compute(problem, winograd, threads);
      ExpectWithin(kPromisedEpsilons, together, exact);
      EXPECT(alone.output == together.output);
      EXPECT(alone.input_gradient == together.input_gradient);
      EXPECT(alone.filter_gradient == together.filter_gradient);
    }
  }
}

const Shape kSmall = {1, 5, 9, {9, 9, 3, 1, 1, 1}, {10, 10, 3, 1, 1, 1}};

void TestWholeNumbersStayExact(int threads) {
  Problem problem(kSmall);
  for (Values* values : {&problem.input, &problem.filter, &problem.gradient}) {
    for (float& value : *values) value = std::round(9 * value);
  }
  ExpectWithin(0, Compute(problem, Winograd::kWherePossible, threads), Reference(problem));
}

void TestABlurOfSparsePixelsIsNeverNegative(int threads) {
  Problem problem(kSmall);
  for (float& weight : problem.filter) weight = std::abs(weight);
  for (float& value : problem.input) value = value > 0.97f ? value : 0;
  const Values output = Compute(problem, Winograd::kWherePossible, threads).output;
  EXPECT(*std::min_element(output.begin(), output.end()) == 0);
}

void TestAnyNanOrInfinityIsDeclined(int threads) {
  ThreadWorkers workers(threads);
  for (const Winograd winograd : {Winograd::kOff, Winograd::kWherePossible}) {
    for (int trial = 0; trial < 20; ++trial) {
      Problem p(kSmall);
      Values& spoiled = trial % 4 < 2 ? p.input : p.filter;
      spoiled[Between(0, spoiled.size() - 1)] = trial % 2 ? kUnwritten : -std::numeric_limits<float>::infinity();
      Epilogue relu;  // It would turn a negative infinity into zero.
      relu.activation = Activation::kRelu;
      EXPECT(!Forward(p.shape, p.input.data(), p.filter.data(), p.gradient.data(), relu, winograd, nullptr, workers));
    }
  }
}

void TestEpilogueRoundsEachStep(int threads) {
  ThreadWorkers workers(threads);
  const Problem p(kSmall);
  const Index channels = p.shape.out_channels;
  const Values bias = RandomValues(channels), scale = RandomValues(channels), shift = RandomValues(channels);
  const Epilogue epilogue = {bias.data(), scale.data(), shift.data(), p.gradient.data(), Activation::kRelu};
  for (const Winograd winograd : {Winograd::kOff, Winograd::kWherePossible}) {
    Values expected = Compute(p, winograd, threads).output, actual(expected.size());
    for (std::size_t i = 0; i < expected.size(); ++i) {
      const volatile float scaled = (expected[i] + bias[i % channels]) * scale[i % channels];
      expected[i] = std::max(0.0f, scaled + shift[i % channels] + p.gradient[i]);
    }
    EXPECT(Forward(p.shape, p.input.data(), p.filter.data(), actual.data(), epilogue, winograd, nullptr, workers));
    EXPECT(actual == expected);
  }
}

}  // namespace
}  // namespace tfbuild::convolution

int main(int argc, char** argv) {
  using namespace tfbuild::convolution;
  const int threads = tfbuild::TestThreads(argc, argv);
  TestEveryAlgorithm(threads);
  TestRandomShapes(threads);
  TestThreadsChangeNoBit(threads);
  TestWholeNumbersStayExact(threads);
  TestABlurOfSparsePixelsIsNeverNegative(threads);
  TestAnyNanOrInfinityIsDeclined(threads);
  TestEpilogueRoundsEachStep(threads);
  return tfbuild::TestResult();
}
