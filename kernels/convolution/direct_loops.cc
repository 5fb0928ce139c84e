#include <algorithm>

#include "convolution/direct.h"
#include "gemm/parts.h"
#include "gemm/product.h"

namespace tfbuild::convolution::direct {
namespace {

using gemm::Matrix;
using gemm::Range;

bool IsPointwise(const Axis& axis) {
  return axis.taps == 1 && axis.stride == 1 && axis.padding == 0 && axis.input == axis.output;
}

// The matrix of patches, or its transpose.
class Patches final : public gemm::LeftOperand {
 public:
  Patches(const Shape& shape, const float* input, bool transposed)
      : shape_(shape), input_(input), transposed_(transposed) {}

  bool IsTransposed() const override { return transposed_; }

  Matrix Block(Range rows, Range terms, float* scratch) const override {
    if (IsPointwise(shape_.y) && IsPointwise(shape_.x)) {
      const Matrix image = {input_, shape_.in_channels, 1};
      return gemm::LeftMatrix(transposed_ ? image.Transposed() : image).Block(rows, terms, scratch);
    }
    return transposed_ ? Gather(terms, rows, scratch).Transposed() : Gather(rows, terms, scratch);
  }

 private:
  // A place in a patch: a tap of the filter, and a channel.
  struct Place {
    Index y, x, channel;
  };

  Matrix Gather(Range pixels, Range values, float* scratch) const {
    const Index stride = gemm::ScratchStride(values.count), channels = shape_.in_channels;
    const Index tap = values.first / channels;
    const Place start = {tap / shape_.x.taps, tap % shape_.x.taps, values.first % channels};
    Index x = pixels.first % shape_.x.output;
    Index y = pixels.first / shape_.x.output % shape_.y.output;
    Index image = pixels.first / shape_.x.output / shape_.y.output;
    for (Index pixel = 0; pixel < pixels.count; ++pixel) {
      GatherPatch(image, y, x, start, values.count, scratch + pixel * stride);
      if (++x < shape_.x.output) continue;
      x = 0;
      if (++y < shape_.y.output) continue;
      y = 0;
      ++image;
    }
    return {scratch, stride, 1};
  }

  TFBUILD_ALWAYS_INLINE void GatherPatch(Index image, Index out_y, Index out_x, Place place, Index count,
                                         float* to) const {
    const Axis &rows = shape_.y, &columns = shape_.x;
    const Index channels = shape_.in_channels;
    const Index top = out_y * rows.stride - rows.padding, left = out_x * columns.stride - columns.padding;
    // Then the taps of a filter row are one run in memory, which matters most with few channels.
    const bool joins_taps = columns.dilation == 1 && left >= 0 && left + columns.taps <= columns.input;
    while (count > 0) {
      const Index y = top + place.y * rows.dilation, x = left + place.x * columns.dilation;
      const Index taps = joins_taps ? columns.taps - place.x : 1;
      const Index run = std::min(count, taps * channels - place.channel);
      if (y >= 0 && y < rows.input && x >= 0 && x < columns.input) {
        const Index pixel = (image * rows.input + y) * columns.input + x;
        gemm::CopyToScratch(input_ + pixel * channels + place.channel, run, to);
      } else {
        gemm::ZeroScratch(run, to);
      }
      to += run;
      count -= run;
      place = place.x + taps < columns.taps ? Place{place.y, place.x + taps, 0} : Place{place.y + 1, 0, 0};
    }
  }

  const Shape shape_;
  const float* const input_;
  const bool transposed_;
};

Index PatchSize(const Shape& shape) { return Taps(shape) * shape.in_channels; }

}  // namespace

Index PreparedFloats(const Shape& shape) { return gemm::PackedFloats(PatchSize(shape), shape.out_channels); }

bool PrepareFilter(const Shape& shape, const Filter& filter, float* prepared, Workers& workers) {
  constexpr Index kChannelBlock = 128;
  constexpr double kCyclesPerValue = 0.5;
  const Index blocks = simd::DivideUp(shape.in_channels, kChannelBlock);
  gemm::Team team(workers, gemm::ThreadsWorthWaking(workers, kCyclesPerValue * PreparedFloats(shape)), 0);
  return team.Run(Taps(shape) * blocks, [&](Index part, float*) {
    const Index tap = part / blocks, channel = part % blocks * kChannelBlock;
    gemm::Pack(filter.Tap(tap / shape.x.taps, tap % shape.x.taps).From(channel, 0),
               std::min(kChannelBlock, shape.in_channels - channel), shape.out_channels,
               prepared + (tap * shape.in_channels + channel) * gemm::kPanelWidth,
               PatchSize(shape) * gemm::kPanelWidth);
    return true;
  });
}

bool Correlate(const Correlation& job, const float* prepared, Workers& workers) {
  const Patches patches(job.shape, job.input, /*transposed=*/false);
  return gemm::Multiply({patches, {{}, prepared}, job.output, job.epilogue},
                        {OutputPixels(job.shape), job.shape.out_channels, PatchSize(job.shape)}, workers);
}

bool FilterGradient(const Shape& shape, const float* input, const float* output_gradient, float* filter_gradient,
                    Workers& workers) {
  const Patches patches(shape, input, /*transposed=*/true);
  const Matrix gradient = {output_gradient, shape.out_channels, 1};
  const auto result = gemm::Destination::Rows(filter_gradient, PatchSize(shape), shape.out_channels);
  return gemm::Multiply({patches, {gradient}, result, {}}, {PatchSize(shape), shape.out_channels, OutputPixels(shape)},
                        workers);
}

}  // namespace tfbuild::convolution::direct
