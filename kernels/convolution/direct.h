// Convolution as a matrix product. Each row of the left operand is the patch of input that one output pixel sees.
// Patches are gathered a block at a time into the cache, and a 1x1 filter reads the image in place.
#pragma once

#include "convolution/correlation.h"

namespace tfbuild::convolution::direct {

Index PreparedFloats(const Shape& shape);
bool PrepareFilter(const Shape& shape, const Filter& filter, float* prepared, Workers& workers);
bool Correlate(const Correlation& job, const float* prepared, Workers& workers);

bool FilterGradient(const Shape& shape, const float* input, const float* output_gradient, float* filter_gradient,
                    Workers& workers);

}  // namespace tfbuild::convolution::direct
