#include "passes/fused_kernel.h"

#include <algorithm>
#include <map>
#include <string>

#include "tensorflow/core/framework/attr_value.pb.h"
#include "tensorflow/core/framework/node_def_util.h"
#include "tensorflow/core/framework/op.h"

namespace tfbuild {

using tensorflow::NodeDef;
using tensorflow::OpKernel;
using tensorflow::OpKernelContext;
using tensorflow::Tensor;

// "wiring" holds, for each original, its number of inputs, its inputs and its number of outputs. Then the outputs.
void Originals::Write(NodeDef* fused) const {
  auto* defs = (*fused->mutable_attr())["originals"].mutable_list();
  auto* wiring = (*fused->mutable_attr())["wiring"].mutable_list();
  for (const Original& node : nodes) {
    defs->add_s(node.def.SerializeAsString());
    wiring->add_i(node.inputs.size());
    for (const int input : node.inputs) wiring->add_i(input);
    wiring->add_i(node.output_count);
  }
  for (const int output : outputs) wiring->add_i(output);
}

Originals Originals::Read(const NodeDef& fused) {
  const tensorflow::AttrSlice attributes(fused);
  const auto& wiring = attributes.Find("wiring")->list().i();
  auto next = wiring.begin();
  Originals originals;
  originals.value_count = attributes.Find("Tin")->list().type_size();
  for (const auto& def : attributes.Find("originals")->list().s()) {
    Original& node = originals.nodes.emplace_back();
    node.def.ParseFromString(def);
    for (auto inputs = *next++; inputs > 0; --inputs) node.inputs.push_back(*next++);
    node.first_output = originals.value_count;
    node.output_count = *next++;
    originals.value_count += node.output_count;
  }
  originals.outputs.assign(next, wiring.end());
  return originals;
}

namespace {

// With oneDNN on, Grappler makes fusions that only oneDNN's kernels know, and leaves the renaming to a later pass.
bool RenameForOneDnn(NodeDef* def) {
  if (def->op().rfind("_Fused", 0) != 0) return false;
  const std::string op = "_MklNative" + def->op().substr(1);
  const tensorflow::OpDef* op_def = nullptr;
  if (!tensorflow::OpRegistry::Global()->LookUpOpDef(op, &op_def).ok()) return false;
  NodeDef renamed = *def;
  renamed.set_op(op);
  renamed.clear_attr();
  for (const auto& attribute : op_def->attr()) {
    if (const auto* value = tensorflow::AttrSlice(*def).Find(attribute.name())) {
      tensorflow::AddNodeAttr(attribute.name(), *value, &renamed);
    }
  }
  tensorflow::AddDefaultsToNodeDef(*op_def, &renamed);
  tensorflow::AddNodeAttr("_kernel", "MklNameChangeOp", &renamed);
  *def = renamed;
  return true;
}

}  // namespace

class FusedKernel::Replay {
 public:
  Replay(Originals originals, tensorflow::DeviceBase* device, int graph_version)
      : originals_(std::move(originals)), last_reader_(originals_.value_count, -1) {
    for (const Original& node : originals_.nodes) {
      for (const int input : node.inputs) last_reader_[input] = kernels_.size();
      kernels_.push_back(MakeKernel(node.def, device, graph_version));
    }
    for (const int output : originals_.outputs) last_reader_[output] = kernels_.size();
  }

  void Run(OpKernelContext* context) const {
    if (!status_.ok()) return context->SetStatus(status_);
    std::vector<Tensor> values(originals_.value_count);
    for (int i = 0; i < context->num_inputs(); ++i) values[i] = context->input(i);
    for (size_t step = 0; step < kernels_.size(); ++step) {
      if (!RunStep(context, step, &values)) return;
    }
    for (int i = 0; i < context->num_outputs(); ++i) context->set_output(i, values[originals_.outputs[i]]);
  }

 private:
  std::unique_ptr<OpKernel> MakeKernel(NodeDef def, tensorflow::DeviceBase* device, int graph_version) {
    const auto make = [&](absl::Status* status) {
      return tensorflow::CreateOpKernel(tensorflow::DeviceType(tensorflow::DEVICE_CPU), device,
                                        device->GetAllocator({}), def, graph_version, status);
    };
    absl::Status status;
    if (auto kernel = make(&status); status.ok()) return kernel;
    if (absl::Status renamed_status; RenameForOneDnn(&def)) {
      if (auto kernel = make(&renamed_status); renamed_status.ok()) return kernel;
    }
    status_.Update(tensorflow::AttachDef(status, def));
    return nullptr;
  }

  bool RunStep(OpKernelContext* context, int step, std::vector<Tensor>* values) const {
    const Original& node = originals_.nodes[step];
    std::vector<Tensor> tensors;
    for (const int input : node.inputs) tensors.push_back((*values)[input]);
    // As in the executor, a value's last reader holds the only reference, and so may reuse its memory.
    for (const int input : node.inputs) {
      if (last_reader_[input] == step) (*values)[input] = Tensor();
    }
    std::vector<tensorflow::TensorValue> inputs;
    for (Tensor& tensor : tensors) inputs.emplace_back(&tensor);
    const std::vector<tensorflow::AllocatorAttributes> output_attributes(node.output_count);

    OpKernelContext::Params params;
    params.op_kernel = kernels_[step].get();
    params.inputs = inputs;
    params.output_attr_array = output_attributes.data();
    params.step_id = context->step_id();
    params.device = context->device();
    params.frame_iter = context->frame_iter();
    params.runner = context->runner();
    params.run_all_kernels_inline = context->run_all_kernels_inline();
    params.function_library = context->function_library();
    params.resource_manager = context->resource_manager();
    params.step_container = context->step_container();
    params.cancellation_manager = context->cancellation_manager();
    OpKernelContext inner(&params, node.output_count);
    kernels_[step]->Compute(&inner);
    if (!inner.status().ok()) {
      context->SetStatus(tensorflow::AttachDef(inner.status(), node.def));
      return false;
    }
    for (int i = 0; i < node.output_count; ++i) {
      const std::unique_ptr<Tensor> output(inner.release_output(i).tensor);
      if (output && last_reader_[node.first_output + i] >= 0) (*values)[node.first_output + i] = std::move(*output);
    }
    return true;
  }

  const Originals originals_;
  std::vector<int> last_reader_;  // By value.
  std::vector<std::unique_ptr<OpKernel>> kernels_;
  absl::Status status_;
};

FusedKernel::FusedKernel(tensorflow::OpKernelConstruction* construction)
    : OpKernel(construction),
      fast_calls_(CounterOf(type_string() + "/float32")),
      replays_(CounterOf(type_string() + "/replayed")),
      graph_version_(construction->graph_def_version()) {}

FusedKernel::~FusedKernel() = default;

void FusedKernel::Compute(OpKernelContext* context) {
  try {
    Timed timed(fast_calls_);
    if (Fast(context)) return;
    timed.Decline();
  } catch (const std::bad_alloc&) {
    // The originals cannot take over, as an input may be overwritten by now.
    return context->SetStatus(absl::ResourceExhaustedError("OOM when allocating working memory for " + name()));
  }
  ++replays_.fast_calls;  // Not timed, as the originals count their own time.
  // Most fused nodes never decline, so their originals' kernels are made only when needed.
  std::call_once(replay_is_made_,
                 [&] { replay_ = std::make_unique<Replay>(originals(), context->device(), graph_version_); });
  replay_->Run(context);
}

std::vector<std::int64_t> FusedKernel::settings() const {
  const auto& settings = tensorflow::AttrSlice(def()).Find("settings")->list().i();
  return {settings.begin(), settings.end()};
}

}  // namespace tfbuild
