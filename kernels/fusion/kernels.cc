// The kernel of a chain. It plans once for each set of shapes, and then only allocates and sweeps.
#include <memory>
#include <mutex>

#include "fusion/chains.h"
#include "fusion/members.h"
#include "fusion/plan.h"
#include "passes/rewrite.h"
#include "runtime/kernel.h"

namespace tfbuild::fusion {
namespace {

constexpr size_t kMostPlans = 8;
// Smaller buffers share one allocation.
constexpr Index kOwnAllocationBytes = 64 << 10;

Index IntegerAt(const Tensor& tensor, Index i) {
  const void* data = tensor.data();
  if (tensor.dtype() == tensorflow::DT_INT64) return static_cast<const std::int64_t*>(data)[i];
  return tensor.dtype() == tensorflow::DT_INT32 ? static_cast<const std::int32_t*>(data)[i]
                                                : static_cast<const std::int16_t*>(data)[i];
}

Argument Describe(const Tensor& tensor, bool may_be_overwritten) {
  Argument argument{TypeOf(tensor.dtype()), {}, {}, may_be_overwritten};
  for (int i = 0; i < tensor.dims(); ++i) argument.shape.push_back(tensor.dim_size(i));
  for (Index i = 0; argument.type == Type::kInteger && i < tensor.NumElements(); ++i) {
    argument.integers.push_back(IntegerAt(tensor, i));
  }
  return argument;
}

// A plan, and what the kernel needs besides to run it.
struct Prepared {
  std::vector<Index> key;
  std::optional<Plan> plan;
  std::vector<TensorShape> output_shapes;
  std::vector<Index> shared_offsets;  // By buffer. -1 for one with its own allocation.
  Index shared_bytes = 0;
};

class ChainKernel : public FusedKernel {
 public:
  explicit ChainKernel(OpKernelConstruction* construction)
      : FusedKernel(construction), chain_(Translate(originals(), num_inputs(), output_types())) {}

 private:
  bool Fast(OpKernelContext* context) override {
    const std::shared_ptr<const Prepared> prepared = Find(context);
    if (!prepared->plan) return false;
    const Plan& plan = *prepared->plan;
    KernelWorkers workers(context);
    size_t sweep_bytes = 0;
    for (const Sweep& sweep : plan.sweeps) sweep_bytes = std::max(sweep_bytes, ScratchBytes(sweep, workers.Count()));
    char* shared = static_cast<char*>(workers.Scratch(prepared->shared_bytes + sweep_bytes + 1));
    if (!shared) return false;

    absl::InlinedVector<void*, 64> places;
    for (int i = 0; i < chain_.expression.argument_count; ++i) places.push_back(ArgumentAt(context, i).data());
    absl::InlinedVector<Tensor, 16> tensors(plan.buffers.size());
    for (size_t i = 0; i < plan.buffers.size(); ++i) {
      const Index offset = prepared->shared_offsets[i];
      if (offset < 0 && !Allocate(context, *prepared, plan.buffers[i], &tensors[i])) return false;
      places.push_back(offset < 0 ? tensors[i].data() : shared + offset);
    }
    for (const Sweep& sweep : plan.sweeps) RunSweep(sweep, places.data(), shared + prepared->shared_bytes, workers);

    for (size_t i = 0; i < plan.outputs.size(); ++i) {
      const int place = plan.outputs[i].place, buffer = place - chain_.expression.argument_count;
      Tensor output;
      if (place < 0) {
        output = Integers(output_type(i), plan.outputs[i].integers);
      } else if (!output.CopyFrom(buffer < 0 ? ArgumentAt(context, place) : tensors[buffer],
                                  prepared->output_shapes[i])) {
        context->SetStatus(absl::InternalError("A fused chain planned an output of the wrong size"));
        break;
      }
      context->set_output(i, std::move(output));
    }
    return true;
  }

  const Tensor& ArgumentAt(OpKernelContext* context, int i) const {
    return i < num_inputs() ? context->input(i) : chain_.constants[i - num_inputs()];
  }

  bool Allocate(OpKernelContext* context, const Prepared& prepared, const Buffer& buffer, Tensor* tensor) const {
    const bool is_output = buffer.output >= 0;
    const auto type = is_output ? output_type(buffer.output) : tensorflow::DT_FLOAT;
    const TensorShape shape = is_output ? prepared.output_shapes[buffer.output] : TensorShape({buffer.bytes / 4});
    if (buffer.donor >= 0) {
      const auto attributes = is_output ? context->output_alloc_attr(buffer.output) : tensorflow::AllocatorAttributes();
      const int index = is_output ? buffer.output : OpKernelContext::Params::kNoReservation;
      if (auto taken =
              context->forward_input(buffer.donor, index, type, shape, tensorflow::DEVICE_MEMORY, attributes)) {
        *tensor = std::move(*taken);
        return true;
      }
    }
    return Temporary(context, type, shape, tensor);
  }

  static Tensor Integers(tensorflow::DataType type, const std::vector<Index>& values) {
    Tensor tensor(type, TensorShape({static_cast<Index>(values.size())}));
    if (type == tensorflow::DT_INT64) {
      std::copy(values.begin(), values.end(), static_cast<std::int64_t*>(tensor.data()));
    } else {
      std::copy(values.begin(), values.end(), static_cast<std::int32_t*>(tensor.data()));
    }
    return tensor;
  }

  std::shared_ptr<const Prepared> Find(OpKernelContext* context) {
    absl::InlinedVector<Index, 128> key;
    for (int i = 0; i < num_inputs(); ++i) {
      const Tensor& input = context->input(i);
      key.push_back(input.dims());
      for (int d = 0; d < input.dims(); ++d) key.push_back(input.dim_size(d));
      if (TypeOf(input.dtype()) != Type::kInteger) continue;
      for (Index j = 0; j < input.NumElements(); ++j) key.push_back(IntegerAt(input, j));
    }
    const std::lock_guard<std::mutex> lock(mutex_);
    for (const auto& known : plans_) {
      if (std::equal(key.begin(), key.end(), known->key.begin(), known->key.end())) return known;
    }
    if (plans_.size() == kMostPlans) plans_.pop_back();
    plans_.insert(plans_.begin(), Prepare(context, {key.begin(), key.end()}));
    return plans_.front();
  }

  std::shared_ptr<const Prepared> Prepare(OpKernelContext* context, std::vector<Index> key) const {
    std::vector<Argument> arguments;
    for (int i = 0; i < chain_.expression.argument_count; ++i) {
      arguments.push_back(Describe(ArgumentAt(context, i), /*may_be_overwritten=*/i < num_inputs()));
    }
    auto prepared = std::make_shared<Prepared>();
    prepared->key = std::move(key);
    prepared->plan = MakePlan(chain_.expression, arguments);
    if (!prepared->plan) return prepared;
    for (const Plan::Output& output : prepared->plan->outputs) prepared->output_shapes.emplace_back(output.shape);
    for (const Buffer& buffer : prepared->plan->buffers) {
      const bool is_shared = buffer.output < 0 && buffer.bytes < kOwnAllocationBytes;
      prepared->shared_offsets.push_back(is_shared ? prepared->shared_bytes : -1);
      if (is_shared) prepared->shared_bytes += (buffer.bytes + 63) / 64 * 64;
    }
    return prepared;
  }

  const Translation chain_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<const Prepared>> plans_;  // The newest first.
};

const Rewrite rewrite(kChainOp, kLastPriority, FuseChains, Make<ChainKernel>);

}  // namespace
}  // namespace tfbuild::fusion
