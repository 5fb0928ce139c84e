// Moves tiles between images and the matrices that Winograd's algorithm multiplies.
#pragma once

#include "convolution/winograd.h"
#include "gemm/block.h"

namespace tfbuild::convolution::winograd {

// What ReadTiles and WriteTiles need.
constexpr Index kTileScratchFloats = 2 * kTileFloats;

// One matrix for each point, with a row for each tile.
struct PointMatrices {
  float* data;
  Index row_stride, point_stride;

  PointMatrices(float* data, Index rows, Index channels)
      : data(data), row_stride(gemm::ScratchStride(channels)), point_stride(gemm::ScratchStride(rows * row_stride)) {}

  static Index Floats(Index points, Index rows, Index channels) {
    return points * PointMatrices(nullptr, rows, channels).point_stride;
  }

  float* At(Index point, Index row = 0) const { return data + point * point_stride + row * row_stride; }
};

// Tiles are numbered by image, row and column.
struct Tiling {
  Index tile_height, tile_width;  // From one tile to the next. Tiles of the input overlap.
  Index rows, columns;

  struct Corner {
    Index image, y, x;
  };

  static Tiling OfOutput(const Shape& shape, const Method& method) {
    return {method.y.outputs, method.x.outputs, simd::DivideUp(shape.y.output, method.y.outputs),
            simd::DivideUp(shape.x.output, method.x.outputs)};
  }

  Tiling OverInput(const Shape& shape) const {
    return {tile_height * shape.y.stride, tile_width * shape.x.stride, rows, columns};
  }

  Corner CornerOf(Index tile) const {
    return {tile / (rows * columns), tile / columns % rows * tile_height, tile % columns * tile_width};
  }
};

struct Images {
  const float* data;
  Index height, width, channels;
  Index top_padding, left_padding;

  static Images Input(const Shape& shape, const float* data) {
    return {data, shape.y.input, shape.x.input, shape.in_channels, shape.y.padding, shape.x.padding};
  }
};

// Transforms tiles into the rows of `points` from `first_row` on. Pixels outside the image are zero.
void ReadTiles(const Images& images, const Tiling& tiling, gemm::Range tiles, const Transform& transform,
               const PointMatrices& points, Index first_row, float* scratch);

// Queues the pixels that ReadTiles will read for these tiles, which span `height` by `width` pixels each.
void PrefetchTiles(const Images& images, const Tiling& tiling, gemm::Range tiles, Index height, Index width,
                   gemm::Prefetcher& prefetcher);

struct FinishedImages {
  gemm::Destination pixels;
  Index channels;
  Epilogue epilogue;
};

// The other way. False if a value is not finite.
bool WriteTiles(const PointMatrices& points, Index first_row, const Transform& transform, const Tiling& tiling,
                gemm::Range tiles, const FinishedImages& images, float* scratch);

}  // namespace tfbuild::convolution::winograd
