// The base of every kernel that stands for several nodes.
//
// A subclass has only a fast path, for the inputs that it is sure of. When that declines, the original nodes are
// replayed with their ordinary kernels, so odd shapes and bad input give stock's results and stock's errors.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "passes/originals.h"
#include "runtime/library.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace tfbuild {

class FusedKernel : public tensorflow::OpKernel {
 public:
  explicit FusedKernel(tensorflow::OpKernelConstruction* construction);
  ~FusedKernel() override;

  void Compute(tensorflow::OpKernelContext* context) final;

 protected:
  // Returns false, having set no output and changed no input, to have the original nodes replayed.
  virtual bool Fast(tensorflow::OpKernelContext* context) = 0;

  // Both are for a constructor: they parse the attributes on each call.
  Originals originals() const { return Originals::Read(def()); }
  std::vector<std::int64_t> settings() const;

 private:
  class Replay;

  Counter& fast_calls_;  // As OP/float32.
  Counter& replays_;     // As OP/replayed.
  const int graph_version_;
  std::once_flag replay_is_made_;
  std::unique_ptr<Replay> replay_;
};

}  // namespace tfbuild
