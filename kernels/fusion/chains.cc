#include "fusion/chains.h"

#include <algorithm>
#include <set>

#include "fusion/disjoint_sets.h"
#include "fusion/members.h"

namespace tfbuild::fusion {
namespace {

using tensorflow::Edge;

constexpr int kNoChain = -1;
// In elements. Constants up to this size become part of the chain's kernel, and values cost less than their dispatch.
constexpr double kSmall = 4096;
constexpr int kDeepestCopy = 8;

// Whether the memory of a tensor may change while nodes still hold it, so that computing again could differ.
bool MutatesTensors(const std::vector<Node*>& nodes) {
  return std::any_of(nodes.begin(), nodes.end(), [](const Node* node) {
    return node->type_string().rfind("Inplace", 0) == 0 || node->type_string() == "_ParallelConcatUpdate" ||
           std::any_of(node->output_types().begin(), node->output_types().end(), tensorflow::IsRefType);
  });
}

bool IsUpdateOf(Value handle, const Node* node) {
  return IsUpdate(node->def()) && GraphEditor::Input(node, 0) == handle;
}

bool FollowsItsUpdate(const Node* read) {
  for (const Edge* edge : read->in_edges()) {
    if (IsUpdateOf(GraphEditor::Input(read, 0), edge->src())) return true;
  }
  return false;
}

class ChainFinder {
 public:
  explicit ChainFinder(GraphEditor& graph) : graph_(graph) {}

  void Run() {
    const std::vector<Node*> nodes = graph_.Nodes();
    if (Classify(nodes) < 2) return;
    Group(nodes);
    if (!MutatesTensors(nodes)) {
      for (int chain = chains_.size() - 1; chain >= 0; --chain) TakeInProducers(chain);
    }
    for (size_t chain = 0; chain < chains_.size(); ++chain) Fuse(chain);
  }

 private:
  struct Facts {
    std::optional<int> cost;  // Only of members.
    bool is_small_constant = false;
    int level = 0;
    int chain = kNoChain;
  };
  struct ById {
    bool operator()(const Node* a, const Node* b) const { return a->id() < b->id(); }
  };
  // A way to get one value into a chain.
  struct Option {
    double cost = 0;
    double new_bytes = 0;       // Of what the chain must then read in addition, which stays in memory until then.
    std::vector<Node*> copies;  // Producers first.
  };

  Facts& FactsOf(const Node* node) {
    if (static_cast<size_t>(node->id()) >= facts_.size()) facts_.resize(node->id() + 1);
    return facts_[node->id()];
  }

  // Returns the number of members.
  int Classify(const std::vector<Node*>& nodes) {
    int members = 0;
    for (const Node* node : nodes) {
      Facts& facts = FactsOf(node);
      const bool is_in_update = graph_.IsVariableAccess(node) && (IsUpdate(node->def()) || FollowsItsUpdate(node));
      if (!graph_.MayTouch(node) && !is_in_update) continue;
      if (node->IsConstant()) {
        const auto& shape = node->attrs().Find("value")->tensor().tensor_shape();
        double elements = 1;
        for (const auto& dimension : shape.dim()) elements *= dimension.size();
        facts.is_small_constant = elements <= kSmall && GraphEditor::Constant({const_cast<Node*>(node), 0});
      } else {
        facts.cost = MemberCost(node->def());
        members += facts.cost.has_value();
      }
    }
    return members;
  }

  // A member gets its own copy of a small constant, and so follows what the constant follows.
  std::vector<const Node*> Predecessors(const Node* node) {
    std::vector<const Node*> found;
    for (const Edge* edge : node->in_edges()) {
      if (FactsOf(node).cost && !edge->IsControlEdge() && FactsOf(edge->src()).is_small_constant) {
        for (const Edge* control : edge->src()->in_edges()) found.push_back(control->src());
      } else if (!edge->src()->IsNextIteration()) {
        found.push_back(edge->src());
      }
    }
    return found;
  }

  bool MayShareAChain(const Node* a, const Node* b) {
    return FactsOf(a).cost && FactsOf(b).cost && graph_.GatesOf(a) == graph_.GatesOf(b) &&
           a->assigned_device_name() == b->assigned_device_name();
  }

  // Members that read the same array can share the pass over it.
  void JoinSiblings(const std::vector<Node*>& nodes, DisjointSets* sets) {
    std::map<std::pair<Value, int>, const Node*> first_readers;
    for (Node* node : nodes) {
      if (FactsOf(node).cost.value_or(0) == 0 || node->num_outputs() == 0) continue;
      for (int i = 0; i < node->num_inputs(); ++i) {
        const Value input = GraphEditor::Input(node, i);
        if (input.node->IsConstant() || Bytes(input) <= sizeof(float) || Bytes(input) < Bytes({node, 0})) continue;
        const Node* first = first_readers.emplace(std::make_pair(input, FactsOf(node).level), node).first->second;
        if (MayShareAChain(first, node)) sets->Join(first->id(), node->id());
      }
    }
  }

  void Group(const std::vector<Node*>& nodes) {
    DisjointSets sets(facts_.size());
    for (const Node* node : nodes) {
      const std::vector<const Node*> predecessors = Predecessors(node);
      int level = 0;
      for (const Node* before : predecessors) {
        const bool leaves_a_chain = FactsOf(before).cost && !MayShareAChain(before, node);
        level = std::max(level, FactsOf(before).level + leaves_a_chain);
      }
      FactsOf(node).level = level;
      for (const Node* before : predecessors) {
        if (FactsOf(before).cost && FactsOf(before).level == level) sets.Join(before->id(), node->id());
      }
    }
    JoinSiblings(nodes, &sets);
    std::vector<Node*> by_level = nodes;
    std::stable_sort(by_level.begin(), by_level.end(),
                     [&](const Node* a, const Node* b) { return facts_[a->id()].level < facts_[b->id()].level; });
    std::vector<int> chain_of_set(facts_.size(), kNoChain);
    for (Node* node : by_level) {
      if (!FactsOf(node).cost) continue;
      int& chain = chain_of_set[sets.Find(node->id())];
      if (chain == kNoChain) {
        chain = chains_.size();
        chains_.emplace_back();
      }
      FactsOf(node).chain = chain;
      chains_[chain].insert(node);
    }
  }

  double Bytes(Value value) {
    constexpr double kUnknownSize = 32, kUnknownElements = 1e6;
    const auto type = value.node->output_type(value.port);
    if (TypeOf(type) == Type::kInteger) return 0;
    const tensorflow::PartialTensorShape shape = graph_.Shape(value);
    double elements = shape.unknown_rank() ? kUnknownElements : 1;
    for (int i = 0; i < shape.dims(); ++i) elements *= shape.dim_size(i) < 0 ? kUnknownSize : shape.dim_size(i);
    return std::max(elements, 1.0) * tensorflow::DataTypeSize(type);
  }

  template <class Predicate>
  static bool AnyReader(Value value, Predicate holds) {
    for (const Edge* edge : value.node->out_edges()) {
      if (edge->src_output() == value.port && holds(edge->dst())) return true;
    }
    return false;
  }

  bool MayCopy(const Node* node, int chain) {
    return FactsOf(node).cost && FactsOf(node).chain != chain && graph_.MayTouch(node) && node->num_outputs() == 1 &&
           TypeOf(node->output_type(0)) != Type::kInteger && !IsReduction(node->def()) &&
           node->assigned_device_name() == (*chains_[chain].begin())->assigned_device_name();
  }

  Option Read(Value value, int chain, bool is_wanted) {
    const auto is_in_chain = [&](const Node* reader) { return FactsOf(reader).chain == chain; };
    if (!is_wanted && AnyReader(value, is_in_chain)) return {};
    const bool is_stored_anyway =
        !FactsOf(value.node).cost || AnyReader(value, [&](const Node* reader) { return !FactsOf(reader).cost; });
    const double bytes = Bytes(value);
    // Writing costs more than reading, as the memory is read first.
    return {bytes / sizeof(float) * kMemoryCost * (is_stored_anyway ? 1 : 2.5), bytes, {}};
  }

  // The cheaper of reading `value` and computing it in the chain. `reader` is the node that is being copied, if any.
  // It `moves` if its original will then be deleted.
  Option Cheapest(Value value, int chain, const Node* reader, bool reader_moves, int depth) {
    const Option read = Read(value, chain, /*is_wanted=*/!reader);
    if (read.cost == 0 || depth == kDeepestCopy || !MayCopy(value.node, chain)) return read;
    const bool moves = reader_moves && !AnyReader(value, [&](const Node* other) {
                         return other != reader && FactsOf(other).chain != chain;
                       });
    Option computed{moves ? 0 : Bytes(value) / sizeof(float) * *FactsOf(value.node).cost, 0, {}};
    const bool is_small_move = moves && Bytes(value) <= kSmall * sizeof(float);
    for (int i = 0; i < value.node->num_inputs(); ++i) {
      const Option input = Cheapest(GraphEditor::Input(value.node, i), chain, value.node, moves, depth + 1);
      computed.cost += input.cost;
      computed.new_bytes += input.new_bytes;
      computed.copies.insert(computed.copies.end(), input.copies.begin(), input.copies.end());
      if (!is_small_move && computed.cost >= read.cost) return read;
    }
    computed.copies.push_back(value.node);
    const double allowed = 1.25 * read.new_bytes + (is_small_move ? 4 * kSmall * sizeof(float) : 0);
    return computed.new_bytes <= allowed ? computed : read;
  }

  void TakeInProducers(int chain) {
    std::set<Value> inputs;
    for (const Node* member : chains_[chain]) {
      for (int i = 0; i < member->num_inputs(); ++i) inputs.insert(GraphEditor::Input(member, i));
    }
    // Earlier values first, as later ones may be cheap to compute from them.
    std::vector<Value> ordered(inputs.begin(), inputs.end());
    std::stable_sort(ordered.begin(), ordered.end(),
                     [&](const Value& a, const Value& b) { return graph_.ComesBefore(a.node, b.node); });
    std::map<Node*, Node*, ById> copies;
    for (const Value& input : ordered) {
      if (copies.count(input.node) || !MayCopy(input.node, chain)) continue;
      for (Node* original : Cheapest(input, chain, nullptr, true, 0).copies) {
        if (!copies.count(original)) copies[original] = CopyInto(chain, original);
      }
    }
    if (copies.empty()) return;
    for (Node* member : chains_[chain]) {
      for (int i = 0; i < member->num_inputs(); ++i) {
        const auto copy = copies.find(GraphEditor::Input(member, i).node);
        if (copy != copies.end()) graph_.Redirect(member, i, {copy->second, 0});
      }
    }
    std::vector<Node*> originals;
    for (const auto& [original, copy] : copies) originals.push_back(original);
    std::sort(originals.begin(), originals.end(), [&](Node* a, Node* b) { return graph_.ComesBefore(b, a); });
    for (Node* original : originals) {
      auto& its_chain = chains_[FactsOf(original).chain];
      its_chain.erase(original);
      if (!graph_.RemoveIfUnused(original)) its_chain.insert(original);
    }
  }

  Node* CopyInto(int chain, const Node* original) {
    Node* copy = graph_.Duplicate(original);
    Facts facts = FactsOf(original);
    facts.chain = chain;
    FactsOf(copy) = facts;
    chains_[chain].insert(copy);
    return copy;
  }

  void TakeInConstants(int chain) {
    std::map<Node*, Node*, ById> copies;
    for (Node* member : std::vector<Node*>(chains_[chain].begin(), chains_[chain].end())) {
      for (int i = 0; i < member->num_inputs(); ++i) {
        Node* constant = GraphEditor::Input(member, i).node;
        if (!FactsOf(constant).is_small_constant) continue;
        if (!copies.count(constant)) copies[constant] = CopyInto(chain, constant);
        graph_.Redirect(member, i, {copies[constant], 0});
      }
    }
    for (const auto& [constant, copy] : copies) graph_.RemoveIfUnused(constant);
  }

  // A read that stayed outside would hold on to the old value, and the update would need new memory.
  void TakeInReads(int chain) {
    for (const Node* update : std::vector<Node*>(chains_[chain].begin(), chains_[chain].end())) {
      if (!IsUpdate(update->def())) continue;
      const Value handle = GraphEditor::Input(update, 0);
      for (const Edge* edge : handle.node->out_edges()) {
        Node* read = edge->dst();
        if (edge->src_output() != handle.port || read->type_string() != "ReadVariableOp") continue;
        if (!graph_.IsVariableAccess(read) || FactsOf(read).cost || !MemberCost(read->def())) continue;
        if (read->assigned_device_name() != update->assigned_device_name() || !LeadsOnlyInto(read, chain)) continue;
        FactsOf(read).cost = 0;
        FactsOf(read).chain = chain;
        chains_[chain].insert(read);
      }
    }
  }

  bool LeadsOnlyInto(const Node* node, int chain) {
    const auto& edges = node->out_edges();
    return !edges.empty() && std::all_of(edges.begin(), edges.end(),
                                         [&](const Edge* edge) { return FactsOf(edge->dst()).chain == chain; });
  }

  void Fuse(int chain) {
    const auto computes = [&](const Node* member) { return *FactsOf(member).cost > 0; };
    if (std::count_if(chains_[chain].begin(), chains_[chain].end(), computes) < 2) return;
    TakeInReads(chain);
    TakeInConstants(chain);
    Replacement replacement{kChainOp, {chains_[chain].begin(), chains_[chain].end()}, {}, {}, {}};
    for (Node* member : replacement.members) {
      if (graph_.IsVariableAccess(member)) replacement.op = kUpdateOp;
      for (int port = 0; port < member->num_outputs(); ++port) {
        const auto is_outside = [&](const Node* reader) { return FactsOf(reader).chain != chain; };
        if (AnyReader({member, port}, is_outside)) replacement.outputs.push_back({member, port});
      }
    }
    graph_.Replace(replacement);
  }

  GraphEditor& graph_;
  std::vector<Facts> facts_;                   // By node id.
  std::vector<std::set<Node*, ById>> chains_;  // By level.
};

}  // namespace

void FuseChains(GraphEditor& graph) { ChainFinder(graph).Run(); }

}  // namespace tfbuild::fusion
