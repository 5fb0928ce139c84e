// Matrix products.
#pragma once

#include "runtime/family.h"

namespace tfbuild {

struct Matrix {
  const void* data;
  Index stride;
  bool transposed;
};
using MatMulLoop = void (*)(Matrix left, Matrix right, void* out, Index out_stride, Index m, Index n, Index k);

extern const Family<MatMulLoop> matmul;

}  // namespace tfbuild
