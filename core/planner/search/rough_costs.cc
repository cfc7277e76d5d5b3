#include "core/planner/search/rough_costs.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <tuple>

#include "absl/container/flat_hash_set.h"
#include "core/planner/constraints/targets.h"
#include "core/planner/cost/host_time.h"
#include "core/planner/cost/useful_work.h"
#include "core/planner/space/arrangements.h"
#include "core/planner/space/parameter_options.h"

namespace meshplan {

RoughCostModel::RoughCostModel(const Workload& workload) : workload_(workload) {
  const Model& model = workload.whole().model;
  const Timing timing = {workload.options().cluster, {1}, BaseLayout(workload.options()).kernels};
  segments_ = model.partition.segments.size();
  absl::flat_hash_set<StorageId> counted;
  expert_count_ = ExpertCount(model);
  row_length_ = std::max<int64_t>(TokensOf(model) / workload.whole().rows.count, 1);
  std::map<std::pair<bool, bool>, std::pair<double, ParameterUse>> kinds;
  double all_elements = 0;
  for (const Input& input : model.graph.inputs) {
    counted.insert(model.storage(input.value));
    if (input.kind != InputKind::kParameter) {
      input_bytes_ += input.type.bytes();
    } else if (input.type.rank() > 0) {
      auto& [elements, use] = kinds[{model.of_experts[input.value], input.requires_grad}];
      elements += input.type.elements();
      use = UseOf(model, input.value);
      all_elements += input.type.elements();
      if (workload.whole().pins.parameters[input.value].on_host != false)
        host_share_ += input.type.elements();
    }
  }
  host_share_ /= std::max(all_elements, 1.0);
  for (auto& [kind, found] : kinds) {
    auto& [elements, use] = found;
    use.type.shape.assign(1, static_cast<int64_t>(elements / segments_));
    use.type.strides.clear();
    (kind.first ? experts_ : weights_).push_back(use);
  }

  double all_seconds = 0, unbroken_seconds = 0;
  for (int index = 0; const Partition::Segment& segment : model.partition.segments) {
    if (std::ranges::binary_search(model.partition.stage_starts, index++)) unbroken_seconds = 0;
    double seconds = 0, saved = 0, passing = 0;
    for (NodeId id : segment.nodes) {
      const NodeTrace& node = model.trace.nodes[id];
      if (model.rules[id].first_of_experts) {
        const std::vector<ValueId> operands = model.graph.nodes[id].Operands();
        const double rows =
            1.0 * model.type(operands[0]).bytes() * model.type(operands[1]).shape[1];
        routed_bytes_ += rows;
        ++routed_segments_;
        // Its rows, and a few tensors as wide as an expert's inside.
        const Shape& first = model.type(operands[*model.rules[id].first_of_experts]).shape;
        saved += rows * (1 + 2.0 * first[2] / first[1]);
      }
      // An own operator has implementations that hold less.
      if (model.graph.nodes[id].op.starts_with("aten."))
        passing = std::max<double>(passing, node.passing_bytes);
      PassKernels& kernels = model.rules[id].first_of_experts ? expert_kernels_ : kernels_;
      kernels.forward.Add(node.forward);
      kernels.backward.Add(node.backward);
      seconds += timing.Seconds(node.forward) + timing.Seconds(node.backward);
      for (StorageId storage : node.saved) {
        if (counted.insert(storage).second) saved += model.trace.storage_bytes[storage];
      }
    }
    if (segment.input && model.type(*segment.input).rank() > 0) {
      const Shape& shape = model.type(*segment.input).shape;
      width_ = std::gcd(width_, row_length_ > 1 ? shape.back() : 0);
    }
    if (segment.input) boundary_bytes_ += model.type(*segment.input).bytes() / segments_;
    saved_bytes_ += saved;
    most_saved_bytes_ = std::max({most_saved_bytes_, saved, passing});
    all_seconds += seconds;
    heaviest_share_ = std::max(heaviest_share_, unbroken_seconds += seconds);
  }
  heaviest_share_ /= std::max(all_seconds, 1e-30);
}

RoughCostModel::PassSeconds RoughCostModel::SecondsOfPart(int64_t parts, int64_t dealt) const {
  return by_parts_.Get({parts, dealt}, [&] {
    const Timing timing(workload_.options().cluster, {1}, BaseLayout(workload_.options()).kernels);
    PassSeconds seconds;
    const auto add = [&](const KernelCounts& kernels, double ways, double& pass) {
      const auto own = [&](const Kernel& kernel) { return OnShare(kernel, ways / parts); };
      pass += kernels.Sum([&](const Kernel& each) { return timing.Seconds(own(each)) / ways; });
      seconds.host += kernels.Sum(
          [&](const Kernel& each) { return HostWorkOf(own(each)).SecondsOn(timing.device()); });
    };
    add(kernels_.forward, 1, seconds.forward);
    add(kernels_.backward, 1, seconds.backward);
    // With fewer experts a device has more tokens for each, so their products are more efficient.
    add(expert_kernels_.forward, std::min(dealt, parts), seconds.forward);
    add(expert_kernels_.backward, std::min(dealt, parts), seconds.backward);
    return seconds;
  });
}

RoughCost RoughCostModel::Estimate(Arrangement arrangement, int64_t budget) const {
  const int meshes = arrangement.meshes;
  const Holdings in_flight =
      in_flights_.Get({meshes, arrangement.interleave, arrangement.micro_batches}, [&] {
        const auto on = [&](int mesh) {
          return InFlight(workload_.options().first_schedule(), arrangement, mesh);
        };
        return Holdings{on(0), on(meshes / 2), on(meshes - 1)};
      });
  RoughCost rough{std::move(arrangement)};
  for (InnerAxis inner :
       {InnerAxis::kSplitsTokens, InnerAxis::kSplitsWeights, InnerAxis::kDealsExperts}) {
    Consider(inner, in_flight, budget, rough);
  }
  return rough;
}

std::vector<RoughCost> RoughCostModel::Estimate(int64_t budget) const {
  std::vector<RoughCost> roughs;
  double least_seconds = kInfinity;
  const auto add = [&](std::vector<Arrangement> arrangements) {
    for (Arrangement& each : arrangements) {
      roughs.push_back(Estimate(std::move(each), budget));
      least_seconds = std::min(least_seconds, roughs.back().seconds);
    }
  };
  add(Arrangements(workload_));
  const double whole_seconds = KernelSeconds(1);
  int tried = 0;
  for (const Division& division : SmallerDivisions(workload_)) {
    const std::vector<double> speeds = workload_.Speeds({{division.devices}, division.meshes});
    const double ideal =
        whole_seconds / division.devices / std::accumulate(speeds.begin(), speeds.end(), 0.0);
    if (ideal * kTuning.least_overhead > least_seconds) continue;
    if (std::isinf(least_seconds) && ++tried > kTuning.max_unfit_divisions) break;
    std::vector<Arrangement> hopeful = Arrangements(workload_, division);
    std::erase_if(hopeful, [&](const Arrangement& each) {
      const double bubble = (each.meshes - 1.0) / each.interleave / each.micro_batches;
      return ideal * (1 + bubble) * kTuning.least_overhead > least_seconds;
    });
    add(std::move(hopeful));
  }
  return roughs;
}

// A segment's parameters get up to half of the `room`, and a step copies about what exceeds that.
void RoughCostModel::MoveToHost(Cost& cost, double room, const Timing& timing) const {
  const double needed = cost.resident + cost.kept + cost.gradient + cost.update;
  if (host_share_ == 0 || needed <= room / 2) return;
  const double share = std::min(host_share_, 1 - std::max(room, 0.0) / 2 / needed);
  cost.traffic_seconds += timing.HostCopySeconds(share * needed);
  for (double* bytes : {&cost.resident, &cost.kept, &cost.gradient, &cost.update})
    *bytes *= 1 - share;
}

void RoughCostModel::Consider(InnerAxis inner, const Holdings& in_flight, int64_t budget,
                              RoughCost& rough) const {
  const auto& [mesh, meshes, interleave, micro_batches, row_shares] = rough.arrangement;
  const bool splits_weights = inner == InnerAxis::kSplitsWeights,
             deals = inner == InnerAxis::kDealsExperts;
  if (deals && (expert_count_ == 0 || mesh.back() == 1 || expert_count_ % mesh.back() != 0)) return;
  if (!row_shares.empty() && mesh.size() == 1 && inner != InnerAxis::kSplitsTokens) return;
  const Timing timing = workload_.TimingOn(rough.arrangement);
  const int last_axis = static_cast<int>(mesh.size()) - 1;
  const std::vector<double> speeds = workload_.Speeds(rough.arrangement);
  const double capacity = std::accumulate(speeds.begin(), speeds.end(), 0.0);
  const double own_segments = segments_ / meshes;
  budget += workload_.ExtraBytes(mesh, 0) / 2;

  // An axis that divides neither the rows nor a row splits nothing, unless it splits weights.
  const int64_t planned_rows = workload_.PlannedRows(rough.arrangement);
  int64_t parts = micro_batches, rows = planned_rows / micro_batches, length = row_length_;
  Axes sequence_axes, gradient_axes;
  for (int axis = 0; axis <= last_axis; ++axis) {
    const bool is_tensor = splits_weights && axis == last_axis;
    if (!is_tensor && mesh[axis] > 1) gradient_axes.push_back(axis);
    if (!is_tensor && rows % mesh[axis] == 0) {
      rows /= mesh[axis];
    } else if (is_tensor ? width_ % mesh[axis] == 0 : length % mesh[axis] == 0) {
      length /= is_tensor ? 1 : mesh[axis];
      sequence_axes.push_back(axis);
    } else if (is_tensor) {
      return;
    } else {
      continue;
    }
    parts *= mesh[axis];
  }
  // The share of the batch's values that a device has room for, which unequal rows raise.
  const double room = 1.0 * planned_rows / workload_.whole().rows.count / parts;
  const double boundary = boundary_bytes_ * room;

  // An axis that does not split rows gathers and scatters activations around each segment: all of
  // them if it splits weights, and else about the keys and values of a split sequence.
  double exchange = 0;
  for (int axis : sequence_axes) {
    exchange += (splits_weights && axis == last_axis ? 2 : 1) * segments_ *
                timing.Seconds(CollectiveKind::kAllGather, {axis}, boundary * mesh[axis]);
  }
  if (deals) {
    exchange += 2 * routed_segments_ *
                timing.Seconds(CollectiveKind::kAllToAll, {last_axis},
                               routed_bytes_ / routed_segments_ * room);
  }
  const PassSeconds kernels = SecondsOfPart(parts, deals ? mesh.back() : 1);
  const double forward = kernels.forward + exchange, both = kernels.total() + 2 * exchange;
  // No cut lies inside a segment, so the busiest mesh has a fraction of one more than the mean.
  const double share =
      meshes == 1 ? 1 / capacity
                  : std::max(1 / capacity + 0.3 / segments_,
                             (heaviest_share_ + (interleave - 1) / segments_) * meshes / capacity);
  const double sending = meshes == 1 ? 0 : 2 * interleave * timing.SendSeconds(boundary);
  const double slots = micro_batches + (meshes - 1.0) / interleave;

  // For each micro-batch in flight.
  const double least_kept = own_segments * boundary;
  const double most_kept = std::max(saved_bytes_ * room / meshes, least_kept + 1);
  const bool is_cast = workload_.options().precision.has_value();
  for (const Storage& storage : Storages(gradient_axes, micro_batches, meshes > 1, is_cast)) {
    Cost cost;
    const auto add = [&](ParameterUse use, bool is_split, const Storage& own) {
      use.micro_batches = micro_batches;
      if (is_split) use.type.shape[0] /= mesh.back();
      cost.Add(CostOfParameter(use, {Placement(mesh.size()), own}, false, 1,
                               workload_.options().optimizer, timing));
    };
    for (const ParameterUse& use : weights_) add(use, splits_weights, storage);
    for (const ParameterUse& use : experts_) {
      Storage own = storage;
      for (Axes* axes : {&own.shard_axes, &own.replicate_axes}) {
        absl::erase_if(*axes, [&](int axis) { return deals && axis == last_axis; });
      }
      add(use, splits_weights || deals, own);
    }
    if (meshes == 1)
      MoveToHost(cost, (budget - least_kept - most_saved_bytes_ * room) / own_segments, timing);
    const double fixed = input_bytes_ / DevicesOf(mesh) +
                         own_segments * (cost.resident + cost.kept) + cost.working +
                         most_saved_bytes_ * room;
    const double least = std::max(fixed + in_flight.first * least_kept,
                                  own_segments * (cost.resident + cost.gradient + cost.update));
    rough.least_bytes = std::min(rough.least_bytes, least);
    if (least > budget) continue;
    const auto recomputed = [&](double held) {  // What is cheap to recompute goes first.
      const double dropped =
          std::max(most_kept + (fixed - budget) / held, 0.0) / (most_kept - least_kept);
      return dropped * dropped;
    };
    // Meshes that recompute more get fewer layers, so their mean counts, here by Simpson's rule.
    const double again = (recomputed(in_flight.first) + 4 * recomputed(in_flight.middle) +
                          recomputed(in_flight.last)) /
                         6;
    const double busy = slots * (share * (both + again * forward) + sending);
    const double exposed =
        timing.ExposedSeconds(own_segments * cost.traffic_seconds,
                              micro_batches > 1 && !storage.reduces_each ? busy / slots : busy);
    // The host makes the same calls for a micro-batch, however small that is.
    const ParameterHostWork groups = HostWorkOfParameters(weights_, storage, {}, mesh);
    const HostWork host = (groups.forward + groups.backward) * own_segments +
                          HostWorkOfPipelineStage() * (meshes > 1 ? interleave : 0);
    const double queuing = slots * (share * kernels.host + host.SecondsOn(timing.device()));
    rough.seconds =
        std::min(rough.seconds, std::max(busy + own_segments * cost.seconds + exposed, queuing));
  }
}

}  // namespace meshplan
