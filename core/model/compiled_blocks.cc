#include "core/model/compiled_blocks.h"

#include <algorithm>
#include <map>
#include <memory>
#include <ranges>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/model/layers.h"
#include "core/model/normalize.h"

namespace meshplan {
namespace {

using NodeIds = std::vector<NodeId>;

// Besides pointwise ones.
constexpr std::string_view kFusableOps[] = {
    "aten._to_copy", "aten.cat",   "aten.contiguous", "aten.glu", "aten.layer_norm", "aten.permute",
    "aten.rms_norm", "aten.slice", "aten.softmax",    "aten.to",  "aten.transpose"};
// Only as a norm has them, since a block cannot split what it sums over.
constexpr std::string_view kFusableReductions[] = {"aten.mean", "aten.sum", "aten.var"};

bool HasNoKernel(const Model& model, NodeId id) {
  return model.trace.nodes[id].forward.kernels.empty();
}

bool IsFusable(const Model& model, NodeId id) {
  const Node& node = model.graph.nodes[id];
  const NodeTrace& facts = model.trace.nodes[id];
  const Rule& rule = model.rules[id];
  if (!model.is_pure[id] || !model.has_rule[id] || facts.is_random || node.rule || node.backward ||
      node.balances_router || rule.localize || rule.may_be_rewritten() ||
      node.outputs.size() != 1 ||
      absl::c_any_of(node.args, [](const Argument& arg) { return arg.size.varies(); })) {
    return false;
  }
  const TensorType& type = model.type(node.outputs.front());
  const bool is_real = type.dtype == DType::kFloat32 || type.dtype == DType::kBFloat16 ||
                       type.dtype == DType::kFloat16;
  if (!is_real || type.rank() < 2 || !model.reads_batch[node.outputs.front()]) return false;
  if (!absl::c_linear_search(kFusableReductions, node.op)) {
    return facts.is_pointwise || absl::c_linear_search(kFusableOps, node.op);
  }
  const Call call = model.CallOf(id);
  return call.Bool("keepdim") && call.Ints("dim").size() == 1 &&
         (call.Ints("dim").front() + call.rank()) % call.rank() == call.rank() - 1;
}

// A view of an operand stays outside if something outside reads it, as a residual does.
NodeIds WithoutSharedViews(NodeIds block, const Model& model) {
  const auto has = [&](std::optional<NodeId> id) { return absl::c_linear_search(block, id); };
  const auto is_shared_view = [&](NodeId id) {
    const Node& node = model.graph.nodes[id];
    return HasNoKernel(model, id) && !has(model.producers[node.Operands().front()]) &&
           !absl::c_all_of(model.readers[node.outputs.front()], has);
  };
  for (auto found = block.begin();
       (found = absl::c_find_if(block, is_shared_view)) != block.end();) {
    block.erase(found);
  }
  return block;
}

// The connected sets of fusable nodes that can each run where its last node does. A set takes no
// more nodes once something outside it has read one of its values.
std::vector<NodeIds> FindBlocks(const Model& model, const NodeIds& nodes) {
  std::set<NodeId> fusable;
  for (NodeId id : std::views::reverse(nodes)) {
    if (!IsFusable(model, id)) continue;
    const auto is_fusable = [&](NodeId reader) { return fusable.contains(reader); };
    const NodeIds& readers = model.readers[model.graph.nodes[id].outputs.front()];
    if (!HasNoKernel(model, id) || absl::c_all_of(readers, is_fusable)) fusable.insert(id);
  }
  std::vector<NodeIds> closed, open;
  for (NodeId id = nodes.front(); id <= nodes.back(); ++id) {
    const Node& node = model.graph.nodes[id];
    const std::vector<ValueId> operands = node.Operands();
    NodeIds joined = {id};
    std::erase_if(open, [&](const NodeIds& block) {
      const bool is_read = absl::c_any_of(operands, [&](ValueId operand) {
        return absl::c_linear_search(block, model.producers[operand]);
      });
      // What is written in place must not change before a block has read it.
      if (!is_read && model.trace.nodes[id].written.empty()) return false;
      if (fusable.contains(id) && model.graph.nodes[block.front()].no_grad == node.no_grad) {
        joined.insert(joined.end(), block.begin(), block.end());
      } else {
        closed.push_back(block);
      }
      return true;
    });
    absl::c_sort(joined);
    if (fusable.contains(id)) open.push_back(std::move(joined));
  }
  closed.insert(closed.end(), open.begin(), open.end());
  return closed;
}

// Tells which dimensions of a block's values are one loop, and which loops must stay whole.
class BlockLoops {
 public:
  BlockLoops(const Model& model, const NodeIds& nodes) : model_(model) {
    for (NodeId id : nodes) Add(id);
  }

  // As `OpRule::sharding` has it. A loop that an output lacks would make that a partial sum.
  std::string Pattern(const std::vector<ValueId>& operands, const std::vector<ValueId>& outputs) {
    const auto count_in = [&](ValueId value, Place loop) {
      return std::ranges::count(std::views::iota(0, model_.type(value).rank()), loop,
                                [&](int dim) { return Find({value, dim}); });
    };
    std::map<Place, char> letters;
    const auto term = [&](std::string* out, ValueId value) {
      for (int dim = 0; dim < model_.type(value).rank(); ++dim) {
        const Place loop = Find({value, dim});
        const bool splits = loop != Find(kWholeLoop) && absl::c_all_of(outputs, [&](ValueId each) {
                              return count_in(each, loop) == 1;
                            });
        const char next = static_cast<char>('a' + letters.size());
        *out += {splits ? letters.try_emplace(loop, next).first->second : '_', ' '};
      }
    };
    const std::string left = absl::StrJoin(operands, ", ", term);
    return absl::StrCat(left, "-> ", absl::StrJoin(outputs, ", ", term));
  }

 private:
  using Place = std::pair<ValueId, int>;  // A dimension of a value.
  static constexpr Place kWholeLoop = {-1, 0};

  Place Find(Place place) const {
    while (parents_.contains(place)) place = parents_.at(place);
    return place;
  }

  void Join(Place a, Place b) {
    if (Find(a) != Find(b)) parents_.emplace(Find(a), Find(b));
  }

  void Add(NodeId id) {
    const Node& node = model_.graph.nodes[id];
    const Rule& rule = model_.rules[id];
    const ValueId output = node.outputs.front();
    const Rule::Tensor& result = rule.outputs.front();
    const auto add = [&](ValueId value, const Rule::Tensor& tensor) {
      for (int dim = 0; dim < tensor.size(); ++dim) {
        const auto is_whole = [&](int factor) { return rule.factors[factor].whole; };
        const auto same = absl::c_find(result, tensor[dim]);
        const bool splits =
            !tensor[dim].empty() && absl::c_none_of(tensor[dim], is_whole) && same != result.end();
        Join({value, dim}, splits ? Place{output, same - result.begin()} : kWholeLoop);
      }
    };
    const std::vector<ValueId> operands = node.Operands();
    for (size_t i = 0; i < operands.size(); ++i) add(operands[i], rule.operands[i]);
    add(output, result);
  }

  const Model& model_;
  std::map<Place, Place> parents_;
};

class CompiledBlock {
 public:
  CompiledBlock(const Model& model, NodeIds nodes) : model_(model), nodes_(std::move(nodes)) {
    for (NodeId id : nodes_) {
      for (ValueId operand : model.graph.nodes[id].Operands()) {
        if (!Has(model.producers[operand]) && !absl::c_linear_search(operands_, operand)) {
          operands_.push_back(operand);
        }
      }
      const ValueId value = model.graph.nodes[id].outputs.front();
      if (value == model.graph.outputs.front() ||
          !absl::c_all_of(model.readers[value], [&](NodeId reader) { return Has(reader); })) {
        outputs_.push_back(value);
      }
    }
    FindSaved();
  }

  NodeId last() const { return nodes_.back(); }

  // It spares a kernel, returns no view, and saves no more than its nodes would.
  bool Gains() const {
    size_t kernels = 0;
    for (NodeId id : nodes_) kernels += model_.trace.nodes[id].forward.kernels.size();
    const auto is_view = [&](ValueId x) { return HasNoKernel(model_, *model_.producers[x]); };
    std::set<StorageId> eager, own;
    for (NodeId id : nodes_) {
      eager.insert(model_.trace.nodes[id].saved.begin(), model_.trace.nodes[id].saved.end());
    }
    for (ValueId output : outputs_) eager.erase(model_.storage(output));  // Its readers save it.
    for (int index : saved_) own.insert(model_.storage(operands_[index]));
    return kernels > 1 && !outputs_.empty() && absl::c_none_of(outputs_, is_view) &&
           BytesOf(own) <= BytesOf(eager);
  }

  Node AsNode() const {
    const Node& last = model_.graph.nodes[nodes_.back()];
    Node node{.name = last.name,
              .op = std::string(kCompiledOp),
              .outputs = outputs_,
              .no_grad = last.no_grad,
              .body = std::make_shared<const Graph>(Body())};
    Argument::List list;
    for (ValueId operand : operands_) list.push_back({Argument::Value{operand}});
    node.args = {{std::move(list)}};
    OpRule& rule = node.rule.emplace();
    rule.saved_operands = saved_;
    rule.sharding = BlockLoops(model_, nodes_).Pattern(operands_, outputs_);
    for (ValueId output : outputs_) {
      rule.outputs.push_back(model_.type(output));
      node.shapes.push_back(model_.type(output).dimensions());
    }
    Path module = PathOf(last.module_path);
    for (NodeId id : nodes_) {
      module.resize(CommonLength(module, PathOf(model_.graph.nodes[id].module_path)));
    }
    node.module_path = absl::StrJoin(module, ".");
    return node;
  }

 private:
  bool Has(std::optional<NodeId> id) const { return id && absl::c_binary_search(nodes_, *id); }

  int64_t BytesOf(const std::set<StorageId>& storages) const {
    int64_t bytes = 0;
    for (StorageId storage : storages) bytes += model_.trace.storage_bytes[storage];
    return bytes;
  }

  // The operands from which all can be computed that autograd saves for the nodes.
  void FindSaved() {
    std::set<ValueId> needed;
    for (NodeId id : std::views::reverse(nodes_)) {
      const std::vector<ValueId> operands = model_.graph.nodes[id].Operands();
      bool runs_again = needed.contains(model_.graph.nodes[id].outputs.front());
      for (StorageId storage : model_.trace.nodes[id].saved) {
        runs_again |=
            absl::c_none_of(operands, [&](ValueId x) { return model_.storage(x) == storage; });
      }
      for (ValueId operand : operands) {
        if (runs_again ||
            absl::c_linear_search(model_.trace.nodes[id].saved, model_.storage(operand))) {
          needed.insert(operand);
        }
      }
    }
    for (int index = 0; index < operands_.size(); ++index) {
      if (needed.contains(operands_[index])) saved_.push_back(index);
    }
  }

  // It has no name of the model's, so that equal blocks are equal to the byte.
  Graph Body() const {
    Graph body{.has_input_types = false};
    std::map<ValueId, ValueId> own;
    const auto define = [&](ValueId value) {
      return own[value] = body.AddValue(absl::StrCat("value_", own.size()));
    };
    for (ValueId operand : operands_) body.inputs.emplace_back().value = define(operand);
    for (NodeId id : nodes_) {
      const Node& given = model_.graph.nodes[id];
      Node node{.op = given.op,
                .overload = given.overload,
                .args = given.args,
                .autocast = given.autocast};
      node.MapOperands([&](ValueId operand) { return own.at(operand); });
      node.outputs = {define(given.outputs.front())};
      node.name = body.value_names.back();
      body.nodes.push_back(std::move(node));
    }
    for (ValueId output : outputs_) body.outputs.push_back(own.at(output));
    return body;
  }

  const Model& model_;
  const NodeIds nodes_;  // In order.
  std::vector<ValueId> operands_, outputs_;
  std::vector<int> saved_;
};

}  // namespace

std::map<NodeId, Node> CompiledBlocks(const Model& model) {
  std::map<NodeId, Node> blocks;
  for (const Partition::Segment& segment : model.partition.segments) {
    for (const NodeIds& nodes : FindBlocks(model, segment.nodes)) {
      const CompiledBlock block(model, WithoutSharedViews(nodes, model));
      if (block.Gains()) blocks[block.last()] = block.AsNode();
    }
  }
  return blocks;
}

bool HasBlocksInside(const Node& node, DeviceType device) {
  return node.op == kRoutedExpertsOp ||
         (node.op == kLinearCrossEntropyOp && device != DeviceType::kCpu);
}

Graph WithCompiledBlocks(const Model& model, DeviceType device) {
  Graph graph = model.graph;
  for (auto& [last, block] : CompiledBlocks(model)) {
    // The other nodes then give values that nothing reads.
    for (ValueId output : block.outputs) {
      graph.nodes[*model.producers[output]].outputs.clear();
    }
    graph.nodes[last] = std::move(block);
  }
  for (Node& node : graph.nodes) node.compiles = HasBlocksInside(node, device);
  std::vector<bool> writes;
  writes.reserve(model.trace.nodes.size());
  for (const NodeTrace& node : model.trace.nodes) writes.push_back(!node.written.empty());
  return Pruned(std::move(graph), std::move(writes));
}

}  // namespace meshplan
