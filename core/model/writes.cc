#include "core/model/writes.h"

#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/strip.h"
#include "core/base/status.h"
#include "core/model/partition.h"
#include "core/sharding/emitter.h"
#include "core/sharding/rule.h"

namespace meshplan {
namespace {

using Names = std::initializer_list<std::string_view>;

constexpr Names kInPlaceViews = {"detach_", "squeeze_", "t_", "transpose_", "unsqueeze_"};
constexpr Names kFills = {"copy_", "fill_", "zero_"};
// Like the pointwise ones, these have a form without the underscore.
constexpr Names kAlsoOutOfPlace = {
    "addmm_",     "baddbmm_",     "bernoulli_",   "cumsum_",         "feature_dropout_",
    "index_add_", "index_copy_",  "index_fill_",  "index_put_",      "masked_scatter_",
    "normal_",    "scatter_",     "scatter_add_", "scatter_reduce_", "tril_",
    "triu_",      "uniform_",     "renorm_",      "addmv_",          "addr_",
    "cauchy_",    "exponential_", "geometric_",   "log_normal_"};
constexpr Names kReshapes = {"_unsafe_view", "flatten",   "reshape", "squeeze",
                             "unflatten",    "unsqueeze", "view"};
constexpr Names kSwaps = {"mT", "numpy_T", "t", "transpose"};

std::string_view NameOf(const Node& node) { return absl::StripPrefix(node.op, "aten."); }
bool IsAmong(const Node& node, Names names) { return absl::c_linear_search(names, NameOf(node)); }

void MakeOutOfPlace(Node& node) {
  if (node.op.ends_with("__")) {
    node.op.erase(node.op.find("__i") + 2, 1);
  } else {
    node.op.pop_back();
  }
  if (node.op == "aten.bernoulli" && node.overload == "float") node.overload = "p";
  if (node.op == "aten.normal") node.op = "aten.normal_functional";
  if (node.op == "aten.pow") node.overload.insert(0, "Tensor_");
  if (node.op == "aten.floor_divide" && node.overload == "Tensor") node.overload.clear();
  node.args.front().name.clear();  // The two forms may name it differently.
  node.autocast.reset();           // It leaves an op in place alone.
}

// By StorageId, whether a write changes it once a node that depends on a parameter has used it.
std::vector<bool> WrittenInTraining(const Graph& graph, const Trace& trace) {
  std::vector<bool> is_searched(trace.storage_bytes.size()), is_used = is_searched, found = is_used;
  const auto storage = [&](ValueId value) { return trace.values[value].storage; };
  for (const Input& input : graph.inputs) {
    is_searched[storage(input.value)] = input.kind == InputKind::kParameter;
  }
  for (NodeId id = 0; id < graph.nodes.size(); ++id) {
    const std::vector<ValueId> operands = graph.nodes[id].Operands();
    if (absl::c_any_of(operands, [&](ValueId value) { return is_searched[storage(value)]; })) {
      for (ValueId operand : operands) is_used[storage(operand)] = true;
      for (ValueId output : graph.nodes[id].outputs) is_searched[storage(output)] = true;
    }
    for (StorageId written : trace.nodes[id].written) found[written] = is_used[written];
  }
  return found;
}

// A backward graph that returns the gradient that it is given.
std::shared_ptr<const Graph> IdentityBackward() {
  return std::make_shared<const Graph>(
      Graph{.value_names = {"gradient"}, .inputs = {Input()}, .outputs = {0}});
}

class WriteRemover {
 public:
  // With `has_updates`, others read the inputs after the graph.
  WriteRemover(const Graph& graph, const Trace& trace, bool has_updates = true)
      : old_(graph),
        trace_(trace),
        has_updates_(has_updates),
        values_(graph.value_names.size()),
        storages_(trace.storage_bytes.size()) {
    for (ValueId id = 0; id < values_.size(); ++id) {
      values_[id] = {.storage = trace.values[id].storage, .current = id};
    }
    const std::vector<bool> is_late = WrittenInTraining(graph, trace);
    for (const Input& input : graph.inputs) {
      StorageOf(input.value).has_owner = true;
      StorageOf(input.value).keeps_writes = has_updates && !is_late[values_[input.value].storage];
    }
    for (NodeId id = 0; id < graph.nodes.size(); ++id) Inspect(id);
  }

  bool changes() const {
    const auto changes = [&](const Storage& s) { return s.is_written && !s.keeps_writes; };
    const auto is_view = [](const Node& node) { return IsAmong(node, kInPlaceViews); };
    return absl::c_any_of(storages_, changes) || absl::c_any_of(old_.nodes, is_view);
  }

  Graph Run() && {
    graph_ = {.value_names = old_.value_names,
              .inputs = old_.inputs,
              .fixed_arguments = old_.fixed_arguments,
              .output_names = old_.output_names};
    for (NodeId id = 0; id < old_.nodes.size(); ++id) {
      const std::vector<ValueId>& outputs = old_.nodes[id].outputs;
      if (Writes(id) && CanRemove(id) && !StorageOf(outputs.front()).keeps_writes) {
        Write(id);
        continue;
      }
      graph_.nodes.push_back(Updated(id));
      for (ValueId output : outputs) values_[output].version = StorageOf(output).version;
    }
    for (ValueId output : old_.outputs) graph_.outputs.push_back(Current(output).id);
    if (has_updates_) AddUpdates();
    return std::move(graph_);
  }

  // The write that makes a storage keep all its writes, if one does.
  std::optional<NodeId> Obstacle(StorageId storage) const { return storages_[storage].obstacle; }

 private:
  struct Facts {
    NodeId producer = -1;
    StorageId storage = 0;
    std::optional<ValueId> base;  // The operand of which it is an alias.
    ValueId current = 0;          // What stands for it, at this version of its storage.
    int version = 0;
  };
  struct Storage {
    bool is_written = false, keeps_writes = false, has_owner = false;
    int version = 0;
    std::optional<NodeId> obstacle;
  };

  Storage& StorageOf(ValueId value) { return storages_[values_[value].storage]; }
  const TensorType& TypeOf(ValueId value) const { return trace_.values[value].type; }
  const Node& ProducerOf(ValueId value) const { return old_.nodes[values_[value].producer]; }
  bool Writes(NodeId id) const {
    return !trace_.nodes[id].written.empty() && !IsAmong(old_.nodes[id], kInPlaceViews);
  }

  void Inspect(NodeId id) {
    const Node& node = old_.nodes[id];
    const std::vector<ValueId> operands = node.Operands();
    for (ValueId output : node.outputs) {
      Facts& facts = values_[output];
      facts.producer = id;
      if (node.backward) {  // A write into its result must not get round its gradient.
        facts.storage = static_cast<StorageId>(storages_.size());
        storages_.push_back({.has_owner = true});
      } else if (!operands.empty() &&
                 trace_.values[operands.front()].storage == trace_.values[output].storage) {
        facts.base = operands.front();
        facts.storage = values_[operands.front()].storage;
      } else {
        Storage& storage = StorageOf(output);
        storage.keeps_writes |= std::exchange(storage.has_owner, true);
      }
    }
    if (!Writes(id)) return;
    for (ValueId operand : operands) {
      if (!absl::c_linear_search(trace_.nodes[id].written, trace_.values[operand].storage))
        continue;
      Storage& storage = StorageOf(operand);
      storage.is_written = true;
      if (CanRemove(id)) continue;
      storage.keeps_writes = true;
      storage.obstacle = id;
    }
  }

  bool CanRemove(NodeId id) const {
    const Node& node = old_.nodes[id];
    const bool has_form = IsAmong(node, kFills) || IsAmong(node, kAlsoOutOfPlace) ||
                          (trace_.nodes[id].is_pointwise && node.op.ends_with('_'));
    if (!has_form || node.outputs.size() != 1 || !values_[node.outputs.front()].base) return false;
    for (ValueId value = *values_[node.outputs.front()].base; values_[value].base;
         value = *values_[value].base) {
      const Node& view = ProducerOf(value);
      if (!IsItsBase(value) && !IsAmong(view, kReshapes) && !IsAmong(view, kSwaps) &&
          !IsAmong(view, {"permute", "select", "slice"})) {
        return false;
      }
    }
    return true;
  }

  // Whether autograd misses the write that made `value`, though what it changed has a gradient.
  bool IsUnseen(ValueId value) const {
    bool is_hidden = ProducerOf(value).no_grad;
    for (; values_[value].base; value = *values_[value].base) {
      is_hidden |= NameOf(ProducerOf(value)).starts_with("detach");
      if (is_hidden && trace_.values[*values_[value].base].requires_grad) return true;
    }
    return false;
  }

  void AddUpdates() {
    graph_.outputs.resize(1 + graph_.output_names.size());
    for (const Input& input : old_.inputs) {
      if (input.kind == InputKind::kUser || StorageOf(input.value).version == 0) continue;
      graph_.outputs.push_back(Current(input.value).id);
      graph_.output_names.push_back({old_.value_names[input.value], /*is_update=*/true});
    }
  }

  bool IsItsBase(ValueId value) const { return TypeOf(value) == TypeOf(*values_[value].base); }

  // A node with bound arguments that reads its operands as they are now.
  Node Updated(NodeId id) {
    Node node = old_.nodes[id];
    node.args = trace_.nodes[id].args;
    node.MapOperands([&](ValueId operand) { return Current(operand).id; });
    if (IsAmong(node, kInPlaceViews)) node.op.pop_back();
    // A new tensor may have other strides than the one that was written.
    if (node.op == "aten.view" && node.overload.empty()) {
      node.op = "aten.reshape";
      node.args.back().name = "shape";
    }
    return node;
  }

  // Takes a view again if its storage was written since.
  Value Current(ValueId value) {
    Facts& facts = values_[value];
    const int version = StorageOf(value).version;
    if (std::exchange(facts.version, version) == version) return {facts.current};
    if (Writes(facts.producer)) return {facts.current = Current(*facts.base).id};
    Node view = Updated(facts.producer);
    for (ValueId& output : view.outputs) {
      values_[output].version = version;
      output = values_[output].current = graph_.AddValue(old_.value_names[output]);
    }
    graph_.nodes.push_back(std::move(view));
    return {facts.current};
  }

  void Write(NodeId id) {
    const ValueId output = old_.nodes[id].outputs.front();
    Emitter emitter(graph_, old_.nodes[id]);
    std::vector<std::pair<ValueId, Value>> changed = {{output, Result(id, emitter)}};
    for (ValueId value = output; values_[value].base; value = *values_[value].base) {
      changed.emplace_back(*values_[value].base, BaseWith(value, changed.back().second, emitter));
    }
    if (IsUnseen(output)) {  // Its views are then taken again, when they are read.
      const auto [root, elements] = changed.back();
      using List = Argument::List;
      changed = {{root, emitter.Op("meshplan::with_backward",
                                   {List{{elements}}, List{{Current(root)}}, List()})}};
      emitter.last().backward = IdentityBackward();
      emitter.last().no_grad = false;
    }
    const int version = ++StorageOf(output).version;
    for (const auto& [value, now] : changed) {
      values_[value].current = now.id;
      values_[value].version = version;
    }
  }

  // What a write puts into its target.
  Value Result(NodeId id, Emitter& emitter) {
    Node node = Updated(id);
    const TensorType& type = TypeOf(node.outputs.front());
    if (IsAmong(node, kFills)) {
      const Arg source = node.args.size() > 1 ? Arg(node.args[1]) : Arg(0);
      const Sizes shape = type.dimensions();
      if (!std::holds_alternative<Value>(source.data)) {
        return emitter.Op("full", {shape, source, {"dtype", type.dtype}}, shape);
      }
      return emitter.Op("_to_copy",
                        {emitter.Op("expand", {source, shape}, shape), {"dtype", type.dtype}});
    }
    const bool may_promote = absl::c_any_of(old_.nodes[id].Operands(), [&](ValueId operand) {
      return TypeOf(operand).dtype != type.dtype;
    });
    MakeOutOfPlace(node);
    const Value result = {graph_.nodes.emplace_back(std::move(node)).outputs.front()};
    return may_promote ? emitter.Op("to.dtype", {result, type.dtype}) : result;
  }

  // A view's base, with `elements` in place of the view's.
  Value BaseWith(ValueId view, Value elements, Emitter& emitter) {
    if (IsItsBase(view)) return elements;
    const ValueId base = *values_[view].base;
    Node node = ProducerOf(view);
    node.args = trace_.nodes[values_[view].producer].args;
    const Sizes shape = TypeOf(base).dimensions();
    if (IsAmong(node, kReshapes)) return emitter.Op("reshape", {elements, shape}, shape);
    if (node.op == "aten.permute") {
      const Shape dims = Call{node}.Ints("dims");
      Shape inverse(dims.size());
      for (int i = 0; i < dims.size(); ++i) inverse[(dims[i] + dims.size()) % dims.size()] = i;
      return emitter.Op("permute", {elements, inverse}, shape);
    }
    std::vector<Arg> args(node.args.begin(), node.args.end());
    args.front() = elements;
    if (IsAmong(node, kSwaps))
      return emitter.Op(absl::StrCat(NameOf(node), ".", node.overload), args, shape);
    args.insert(args.begin(), Current(base));
    return emitter.Op(absl::StrCat(NameOf(node), "_scatter"), args, shape);
  }

  const Graph& old_;
  const Trace& trace_;
  const bool has_updates_;
  std::vector<Facts> values_;      // By ValueId of the old graph.
  std::vector<Storage> storages_;  // By StorageId.
  Graph graph_;
};

// Any other reader would run in the prologue, and so not see what a normalization has left there.
absl::Status CheckStatistics(const Graph& graph, const Trace& trace) {
  std::vector<const Node*> updater(trace.storage_bytes.size());
  for (const Node& node : graph.nodes) {
    const bool updates = UpdatesStatistics(node);
    for (const Argument& arg : node.args) {
      const auto* value = std::get_if<Value>(&arg.data);
      if (value == nullptr) continue;
      const Node*& last = updater[trace.values[value->id].storage];
      if (arg.name.starts_with("running_")) {
        if (updates) last = &node;
      } else if (last != nullptr) {
        return Invalid(Mention(node), " reads the running statistics that ", Mention(*last),
                       " has just updated, which cannot be planned; read them before that");
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace

std::optional<Graph> RemoveWrites(const Graph& graph, const Trace& trace) {
  WriteRemover remover(graph, trace);
  return remover.changes() ? std::optional(std::move(remover).Run()) : std::nullopt;
}

Graph WithoutWrites(const Graph& graph, const Trace& trace) {
  return WriteRemover(graph, trace, /*has_updates=*/false).Run();
}

std::vector<bool> PureNodes(const Graph& graph, const Trace& trace) {
  std::vector<bool> written(trace.storage_bytes.size()), pure;
  for (const NodeTrace& node : trace.nodes) {
    for (StorageId storage : node.written) written[storage] = true;
  }
  const auto is_written = [&](ValueId value) { return written[trace.values[value].storage]; };
  for (NodeId id = 0; const Node& node : graph.nodes) {
    const NodeTrace& facts = trace.nodes[id++];
    pure.push_back(!facts.is_random && !HasEffect({.op = node.op, .args = facts.args}) &&
                   absl::c_none_of(node.outputs, is_written) &&
                   absl::c_none_of(node.Operands(), is_written));
  }
  return pure;
}

absl::Status CheckWrites(const Graph& graph, const Trace& trace) {
  RETURN_IF_ERROR(CheckStatistics(graph, trace));
  const std::vector<bool> searched = SearchedValues(graph);
  std::vector<bool> read_by_searched(trace.storage_bytes.size());
  for (NodeId id = 0; id < graph.nodes.size(); ++id) {
    const std::vector<ValueId> operands = graph.nodes[id].Operands();
    if (absl::c_any_of(operands, [&](ValueId operand) { return searched[operand]; })) {
      for (ValueId operand : operands) read_by_searched[trace.values[operand].storage] = true;
    }
    for (StorageId target : trace.nodes[id].written) {
      if (!read_by_searched[target]) continue;
      const Node& write = graph.nodes[WriteRemover(graph, trace).Obstacle(target).value_or(id)];
      return Invalid(Mention(write), " writes in place into a tensor that takes part in training, ",
                     "which cannot be planned; write it out of place");
    }
  }
  return absl::OkStatus();
}

}  // namespace meshplan
