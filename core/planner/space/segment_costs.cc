#include "core/planner/space/segment_costs.h"

#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <ranges>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"

namespace meshplan {
namespace {

template <typename Range, typename Function>
auto Map(const Range& range, Function function) {
  std::vector<std::decay_t<std::invoke_result_t<Function, decltype(*range.begin())>>> results;
  results.reserve(range.size());
  for (const auto& item : range) results.push_back(std::invoke(function, item));
  return results;
}

// A place at which a value has a placement. Ports that share memory, unless a conversion between
// them makes a copy, form a tree:
//
//                                          +--> operand of q_proj (saves)
//     output of norm --> shared placement -+--> operand of k_proj (saves)
//                                          +--> operand of a view --> its output --> ...
//
// The storage is charged once, at the deepest port that is above all its savers. Below that port,
// each conversion on the way to a saver is charged for its copy.
struct Port {
  ValueId value = 0;
  Variable variable = 0;
  std::vector<Placement> placements;  // For each value of the variable.
  int position = 0;                   // Of the node that it comes before.
  int parent = -1;
  bool is_converted = false;  // From its parent.
  int savers = 0;             // Here and below.
  int root = 0;
};

class Coster {
 public:
  Coster(const SpaceContext& context, int index, const SegmentSpace& space)
      : context_(context),
        model_(context.model),
        index_(index),
        segment_(model_.partition.segments[index]),
        space_(space) {}

  Subproblem Run() && {
    result_.graph.domains = space_.domains;
    AddPorts();
    ChargeParameters();
    if (context_.is_host_bound) ChargeParameterCalls();
    ChargeTemporaries();
    const std::vector<Term> common = terms_;
    for (const KeepChoice& keep_choice : space_.keep_choices) {
      ChargeNodes(keep_choice);
      ChargeConversions(keep_choice);
      if (context_.is_host_bound) ChargeCalls(keep_choice);
      ChargeSaved(keep_choice);
      ChargeCopies(keep_choice);
      result_.variants.push_back(std::exchange(terms_, common));
    }
    return std::move(result_);
  }

 private:
  int AddPort(Port port) {
    const int index = static_cast<int>(ports_.size());
    port.root = port.parent < 0 ? index : ports_[port.parent].root;
    ports_.push_back(std::move(port));
    return index;
  }

  void AddPorts() {
    absl::flat_hash_map<ValueId, int> source;  // The port that a value's readers convert from.
    if (segment_.input) source[*segment_.input] = AddPort({*segment_.input, kInput, space_.input});
    for (const auto& [value, own] : space_.carried)
      source[value] = AddPort({value, own.variable, own.placements});
    for (size_t i = 0; i < segment_.parameters.size(); ++i) {
      const auto& [variable, options] = space_.parameters[i];
      source[segment_.parameters[i]] =
          AddPort({segment_.parameters[i], variable, Map(options, &ParameterOption::placement)});
    }
    for (int position = 0; position < segment_.nodes.size(); ++position) {
      const NodeId id = segment_.nodes[position];
      const SegmentSpace::NodeChoice& choice = space_.nodes[position];
      absl::flat_hash_map<StorageId, int> holder;  // The node's first port in each storage.
      const std::vector<ValueId> operands = model_.graph.nodes[id].Operands();
      for (size_t i = 0; i < operands.size(); ++i) {
        const bool searched = model_.partition.searched[operands[i]];
        const auto placement = [i](const Strategy& strategy) { return strategy.operands[i]; };
        holder.try_emplace(model_.storage(operands[i]),
                           AddPort({operands[i], choice.variable, Map(choice.strategies, placement),
                                    position, searched ? source.at(operands[i]) : -1, searched}));
      }
      for (size_t i = 0; i < choice.shared.size(); ++i) {
        const ValueId value = model_.graph.nodes[id].outputs[i];
        const auto alias = holder.find(model_.storage(value));
        const auto placement = [i](const Strategy& strategy) { return strategy.outputs[i]; };
        int port = AddPort({value, choice.variable, Map(choice.strategies, placement), position + 1,
                            alias == holder.end() ? -1 : alias->second});
        holder.try_emplace(model_.storage(value), port);
        if (const auto& shared = choice.shared[i]) {
          port = AddPort({value, shared->variable, shared->placements, position + 1, port, true});
          // It stays through its readers' backwards, and so does the sum of their gradients.
          if (model_.partition.carried[value])
            ChargePart(ports_[port], model_.type(value).bytes(),
                       {.kept = 1.0 + model_.requires_grad(value)});
        }
        source[value] = port;
      }
      for (StorageId storage : model_.trace.nodes[id].saved) {
        const auto saved = holder.find(storage);
        if (saved != holder.end()) ++ports_[saved->second].savers;
      }
    }
    for (const Port& port : std::views::reverse(ports_)) {
      if (port.parent >= 0) ports_[port.parent].savers += port.savers;
    }
    output_port_ = source.at(segment_.output);
  }

  void Charge(const Scope& scope, SharedTable table, const Cost& unit) {
    const auto [found, is_new] = scopes_.try_emplace(scope, scopes_.size());
    if (is_new) result_.graph.scopes.push_back(scope);
    terms_.push_back({found->second, std::move(table), unit});
  }

  void Charge(Variable variable, const std::vector<double>& amounts, const Cost& unit) {
    if (absl::c_all_of(amounts, [](double amount) { return amount == 0; })) return;
    Charge({variable}, std::make_shared<const Table>(amounts.begin(), amounts.end()), unit);
  }

  // Charges a device's part of a tensor of `bytes` that is placed as the port is.
  void ChargePart(const Port& port, double bytes, const Cost& unit) {
    Charge(port.variable,
           Map(port.placements,
               [&](const Placement& placement) {
                 return bytes /
                        GroupSize(context_.timing.mesh(), AxesOf(placement, AxisPlacement::kShard));
               }),
           unit);
  }

  double StorageBytes(const Port& port) const {
    return model_.trace.storage_bytes[model_.storage(port.value)];
  }

  void ChargeParameters() {
    double all_bytes = 1;
    for (ValueId parameter : segment_.parameters) all_bytes += model_.type(parameter).bytes();
    for (size_t i = 0; i < segment_.parameters.size(); ++i) {
      const ValueId parameter = segment_.parameters[i];
      if (!Owns(model_, index_, parameter)) continue;
      const auto costs = Map(space_.parameters[i].options, [&](const ParameterOption& option) {
        return CostOfParameter(UseOf(model_, parameter), option, model_.partition.tied[parameter],
                               model_.type(parameter).bytes() / all_bytes, context_.optimizer,
                               context_.timing);
      });
      for (auto field : Cost::kFields) {
        Cost unit;
        unit.*field = 1;
        Charge(space_.parameters[i].variable, Map(costs, field), unit);
      }
    }
  }

  // A parameter without a group is cast or fetched from the host by its segment, whose products
  // save the copy. A recomputation makes it again.
  void ChargeCopies(const KeepChoice& keep_choice) {
    for (size_t i = 0; i < segment_.parameters.size(); ++i) {
      const ParameterUse use = UseOf(model_, segment_.parameters[i]);
      const auto bytes = [&](const ParameterOption& option) -> double {
        const bool is_cast = use.stored != use.type.dtype && !option.storage.needs_group();
        if (!is_cast && !option.storage.is_fetched()) return 0;
        return LocalType(use.type, option.placement, context_.timing.mesh()).bytes();
      };
      const auto seconds = [&](const ParameterOption& option) {
        return keep_choice.mode == KeepMode::kAll ? 0 : FetchSeconds(use, option, context_.timing);
      };
      const auto& [variable, options] = space_.parameters[i];
      Charge(variable, Map(options, bytes), SavedUnit(keep_choice));
      Charge(variable, Map(options, seconds), {.traffic_seconds = runs_});
    }
  }

  void ChargeNodes(const KeepChoice& keep_choice) {
    for (int position = 0; position < space_.nodes.size(); ++position) {
      const SegmentSpace::NodeChoice& node = space_.nodes[position];
      const bool is_kept = absl::c_linear_search(keep_choice.kept, position);
      const auto seconds = [&](const NodeCost& cost) {
        const double again = cost.forward_seconds - (is_kept ? cost.keepable_seconds : 0);
        return cost.forward_seconds + cost.backward_seconds +
               (position < keep_choice.rerun_end ? again : 0);
      };
      Charge(node.variable, Map(node.costs, seconds), {.seconds = runs_});
      Charge(node.variable, Map(node.costs, &NodeCost::internal_bytes), SavedUnit(keep_choice));
      if (is_kept) Charge(node.variable, Map(node.costs, &NodeCost::keepable_bytes), {.kept = 1});
    }
  }

  const ConversionCosts& ConversionsTo(const Port& port) {
    const ConversionCosts*& costs = conversions_[&port];
    if (!costs) {
      costs = &context_.node_costs.OfConversions(port.value, ports_[port.parent].placements,
                                                 port.placements);
    }
    return *costs;
  }

  Scope EdgeTo(const Port& port) const { return {ports_[port.parent].variable, port.variable}; }

  // Temporaries are not live together, so their cost is a maximum, which no sum of terms can state.
  // The least that this maximum can be is charged once, and each temporary pays for its excess.
  // That is close for layouts that split their work, and steers away from the others.
  void ChargeTemporaries() {
    double least = 0;
    for (const SegmentSpace::NodeChoice& node : space_.nodes) {
      least = std::max(least, std::ranges::min(Map(node.costs, &NodeCost::temporary_bytes)));
    }
    const auto excess = [least](double bytes) {
      return static_cast<float>(std::max(bytes - least, 0.0));
    };
    Charge(kOutput, std::vector(space_.domains[kOutput], least), {.working = 1});
    ChargePart(ports_[output_port_], model_.type(segment_.output).bytes(), {.working = 1});
    for (const SegmentSpace::NodeChoice& node : space_.nodes) {
      Charge(
          {node.variable},
          std::make_shared<const Table>(Map(Map(node.costs, &NodeCost::temporary_bytes), excess)),
          {.working = 1});
    }
    for (const Port& port : ports_) {
      if (!port.is_converted) continue;
      Charge(EdgeTo(port),
             std::make_shared<const Table>(Map(*ConversionsTo(port).temporary_bytes, excess)),
             {.working = 1});
    }
  }

  static bool IsRerun(const Port& port, const KeepChoice& keep_choice) {
    return keep_choice.mode != KeepMode::kAll && port.position <= keep_choice.rerun_end;
  }

  void ChargeConversions(const KeepChoice& keep_choice) {
    for (const Port& port : ports_) {
      if (!port.is_converted) continue;
      Charge(EdgeTo(port), ConversionsTo(port).forward_seconds,
             {.seconds = IsRerun(port, keep_choice) ? 2 * runs_ : runs_});
      Charge(EdgeTo(port), ConversionsTo(port).backward_seconds, {.seconds = runs_});
    }
  }

  // In a step, of what the host does for each micro-batch.
  double HostSeconds(const HostWork& work) const {
    return runs_ * work.SecondsOn(context_.timing.device());
  }

  // Each parameter pays its share of a group of all, since a segment's are mostly stored alike.
  void ChargeParameterCalls() {
    const auto uses = Map(segment_.parameters, [&](ValueId id) { return UseOf(model_, id); });
    const MicroBatchPlace place{.is_first = runs_ == 1, .is_last = runs_ == 1};
    const auto seconds = [&](const ParameterOption& option) {
      const ParameterHostWork work =
          HostWorkOfParameters(uses, option.storage, place, context_.timing.mesh());
      return HostSeconds(work.forward + work.backward) / uses.size();
    };
    for (size_t i = 0; i < uses.size(); ++i) {
      const auto& [variable, options] = space_.parameters[i];
      if (Owns(model_, index_, segment_.parameters[i]))
        Charge(variable, Map(options, seconds), {.seconds = 1});
    }
  }

  void ChargeCalls(const KeepChoice& keep_choice) {
    for (int position = 0; position < space_.nodes.size(); ++position) {
      const auto seconds = [&](const NodeCost& cost) {
        const HostWork rerun = position < keep_choice.rerun_end ? cost.forward_host : HostWork();
        const bool is_kept = absl::c_linear_search(keep_choice.kept, position);
        return HostSeconds(cost.forward_host + cost.backward_host +
                           HostWorkOfRecompute(rerun, is_kept ? 1 : 0));
      };
      const SegmentSpace::NodeChoice& node = space_.nodes[position];
      Charge(node.variable, Map(node.costs, seconds), {.seconds = 1});
    }
    const HostWork once = HostWorkOfCollective(), twice = once + HostWorkOfRecompute(once, 0);
    for (const Port& port : ports_) {
      if (!port.is_converted) continue;
      Charge(EdgeTo(port), ConversionsTo(port).forward_collectives,
             {.seconds = HostSeconds(IsRerun(port, keep_choice) ? twice : once)});
      Charge(EdgeTo(port), ConversionsTo(port).backward_collectives,
             {.seconds = HostSeconds(once)});
    }
  }

  // What autograd saves stays from forward on, or exists only while the segment is recomputed.
  static Cost SavedUnit(const KeepChoice& keep_choice) {
    return keep_choice.mode == KeepMode::kAll ? Cost{.kept = 1} : Cost{.working = 1};
  }

  // Whether a root's storage is live anyway, so that only its copies cost more.
  bool IsHeld(const Port& root, const KeepChoice& keep_choice) const {
    if (model_.input(root.value) || !model_.partition.searched[root.value]) return true;
    if (model_.partition.carried[root.value]) return true;
    if (root.variable == kInput) return keep_choice.mode != KeepMode::kAll;
    return absl::c_linear_search(keep_choice.kept, root.position - 1);
  }

  void ChargeSaved(const KeepChoice& keep_choice) {
    const bool is_region = keep_choice.mode != KeepMode::kAll;
    if (is_region && segment_.input) {
      ChargePart(ports_[0], StorageBytes(ports_[0]),
                 keep_choice.keeps_input ? Cost{.kept = 1} : Cost{.working = 1});
    }
    std::map<int, const Port*> charged;  // By root.
    for (const Port& port : ports_) {
      const Port& root = ports_[port.root];
      if (!model_.partition.searched[port.value] && !model_.input(port.value) &&
          (is_region || port.savers > 0)) {  // All readers of a side value share its bytes.
        ChargePart(port, StorageBytes(port) / model_.readers[port.value].size(), {.kept = 1});
      }
      if (port.savers == 0) continue;
      if (port.savers == root.savers && !IsHeld(root, keep_choice)) {
        charged[port.root] = &port;
      } else if (port.is_converted) {
        Charge(EdgeTo(port), ConversionsTo(port).copy_bytes, SavedUnit(keep_choice));
      }
    }
    for (const auto& [root, port] : charged)
      ChargePart(*port, StorageBytes(*port), SavedUnit(keep_choice));
  }

  const SpaceContext& context_;
  const Model& model_;
  int index_;
  const Partition::Segment& segment_;
  const SegmentSpace& space_;
  const double runs_ = model_.micro_batches();
  std::vector<Port> ports_;  // Parents come first, and the input's is the very first.
  int output_port_ = 0;
  absl::flat_hash_map<const Port*, const ConversionCosts*> conversions_;
  absl::flat_hash_map<Scope, int> scopes_;
  std::vector<Term> terms_;  // Of the variant at hand.
  Subproblem result_;
};

}  // namespace

Subproblem CostSegment(const SpaceContext& context, int segment, const SegmentSpace& space) {
  return Coster(context, segment, space).Run();
}

}  // namespace meshplan
