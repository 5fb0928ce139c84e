#include "depthwise/depthwise.h"
#include "depthwise/families.h"
#include "pooling/sliding.h"
#include "runtime/kernel.h"

namespace tfbuild {
namespace {

// Stock's own kernels take neither unequal strides nor dilations.
std::optional<Sliding> ReadSliding(const tensorflow::NodeDef& def) {
  const auto sliding = Sliding::Read(def);
  if (!sliding || sliding->strides[0] != sliding->strides[1]) return std::nullopt;
  if (def.attr().count("dilations") && SpatialAttribute(def, "dilations") != Pair{1, 1}) return std::nullopt;
  return sliding;
}

// Nothing unless there is one filter for each channel.
std::optional<Window> Place(const Sliding& sliding, const TensorShape& in, const TensorShape& filter) {
  if (in.dims() != 4 || filter.dims() != 4) return std::nullopt;
  if (filter.dim_size(2) != in.dim_size(3) || filter.dim_size(3) != 1) return std::nullopt;
  return sliding.Over(in, {filter.dim_size(0), filter.dim_size(1)});
}

float* Floats(const Tensor& tensor) { return static_cast<float*>(tensor.data()); }

bool IsFinite(const Tensor& filter) { return AllWeightsFinite(Floats(filter), filter.NumElements()); }

void Convolve(OpKernelContext* context, const Window& window, const Epilogue& epilogue) {
  if (Tensor* out = Output(context, OutputShape(window))) {
    KernelWorkers workers(context);
    Depthwise(window, Floats(context->input(0)), Floats(context->input(1)), epilogue, Floats(*out), workers);
  }
}

bool RunConvolution(OpKernelContext* context, const Sliding& sliding) {
  const auto window = Place(sliding, context->input(0).shape(), context->input(1).shape());
  if (!window || !IsFinite(context->input(1))) return false;
  Convolve(context, *window, {});
  return true;
}

bool RunInputGradient(OpKernelContext* context, const Sliding& sliding) {
  const Tensor &filter = context->input(1), &out_gradient = context->input(2);
  const auto shape = GivenShape(context->input(0));
  const auto window = shape ? Place(sliding, *shape, filter.shape()) : std::nullopt;
  if (!window || out_gradient.shape() != OutputShape(*window) || !IsFinite(filter)) return false;
  if (Tensor* in_gradient = Output(context, *shape)) {
    KernelWorkers workers(context);
    DepthwiseInputGradient(*window, Floats(filter), Floats(out_gradient), Floats(*in_gradient), workers);
  }
  return true;
}

// If so, a NaN or an infinity anywhere in the output's gradient shows in the filter's.
bool EveryWindowHoldsInput(const Window& window) {
  const auto holds = [](const WindowAxis& axis) {
    return axis.InputsOf(0).size() > 0 && axis.InputsOf(axis.out - 1).size() > 0;
  };
  return holds(window.rows) && holds(window.columns);
}

// Where the result is not finite, the padding may have had a part in it. Stock then computes it again.
bool RunFilterGradient(OpKernelContext* context, const Sliding& sliding) {
  const Tensor &in = context->input(0), &out_gradient = context->input(2);
  const auto shape = GivenShape(context->input(1));
  const auto window = shape ? Place(sliding, in.shape(), *shape) : std::nullopt;
  if (!window || out_gradient.shape() != OutputShape(*window) || !EveryWindowHoldsInput(*window)) return false;
  Tensor gradient;
  KernelWorkers workers(context);
  if (!Temporary(context, tensorflow::DT_FLOAT, *shape, &gradient)) return false;
  if (!DepthwiseFilterGradient(*window, Floats(in), Floats(out_gradient), Floats(gradient), workers)) return false;
  if (!IsFinite(gradient)) return false;
  context->set_output(0, gradient);
  return true;
}

template <bool (*Run)(OpKernelContext*, const Sliding&)>
FastPath<NoLoop> MakePath(OpKernelConstruction* op) {
  const auto sliding = ReadSliding(op->def());
  if (!sliding) return nullptr;
  return [sliding = *sliding](OpKernelContext* context, NoLoop) { return Run(context, sliding); };
}

}  // namespace

const Family<NoLoop> depthwise_convolution{MakePath<RunConvolution>};
const Family<NoLoop> depthwise_input_gradient{MakePath<RunInputGradient>};
const Family<NoLoop> depthwise_filter_gradient{MakePath<RunFilterGradient>};

}  // namespace tfbuild
