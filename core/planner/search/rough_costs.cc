#include "core/planner/search/rough_costs.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "absl/container/flat_hash_set.h"
#include "core/planner/space/arrangements.h"
#include "core/planner/space/parameter_options.h"

namespace meshplan {
namespace {

class KernelCounter {
 public:
  void Add(const Work& work) {
    for (const Kernel& kernel : work.kernels) {
      const auto [found, is_new] = index_.try_emplace(
          {kernel.family, kernel.flop, kernel.bytes, kernel.depth, kernel.outputs}, counts.size());
      if (is_new) counts.emplace_back(kernel, 0);
      ++counts[found->second].second;
    }
  }

  std::vector<std::pair<Kernel, int>> counts;

 private:
  std::map<std::tuple<Kernel::Family, int64_t, int64_t, int64_t, int64_t>, size_t> index_;
};

// Of one of so many equal parts of each kernel.
double SecondsOfPart(const std::vector<std::pair<Kernel, int>>& kernels, int64_t parts,
                     const Timing& timing) {
  double seconds = 0;
  for (auto [kernel, count] : kernels) {
    kernel.flop /= parts;
    kernel.bytes /= parts;
    kernel.extra_bytes /= parts;
    // A weight's gradient is a sum over the batch, and other products have it in their result.
    const bool sums_batch =
        kernel.kind == Kernel::kMatmul && 1.0 * kernel.depth * kernel.depth > kernel.outputs;
    int64_t& divided = sums_batch ? kernel.depth : kernel.outputs;
    divided = (divided + parts - 1) / parts;
    seconds += count * timing.Seconds(kernel);
  }
  return seconds;
}

}  // namespace

RoughCostModel::RoughCostModel(const Workload& workload) : workload_(workload) {
  const Model& model = workload.whole().model;
  const Timing timing = workload.TimingOn({1});
  segments_ = model.partition.segments.size();
  absl::flat_hash_set<StorageId> counted;
  std::map<bool, double> elements;
  std::map<bool, ParameterUse> uses;
  for (const Input& input : model.graph.inputs) {
    counted.insert(model.storage(input.value));
    if (input.kind != InputKind::kParameter) {
      input_bytes_ += input.type.bytes();
    } else if (input.type.rank() > 0) {
      elements[input.requires_grad] += input.type.elements();
      uses[input.requires_grad] = UseOf(model, input.value);
    }
  }
  for (auto& [is_trained, use] : uses) {
    use.type.shape.assign(1, static_cast<int64_t>(elements[is_trained] / segments_));
    use.type.strides.clear();
    weights_.push_back(use);
  }

  KernelCounter forward, backward;
  double all_seconds = 0;
  for (const Partition::Segment& segment : model.partition.segments) {
    double seconds = 0, saved = 0;
    for (NodeId id : segment.nodes) {
      const NodeTrace& node = model.trace.nodes[id];
      forward.Add(node.forward);
      backward.Add(node.backward);
      seconds += timing.Seconds(node.forward) + timing.Seconds(node.backward);
      host_ += HostWorkOf(node.forward) + HostWorkOf(node.backward);
      for (StorageId storage : node.saved) {
        if (counted.insert(storage).second) saved += model.trace.storage_bytes[storage];
      }
    }
    if (segment.input) boundary_bytes_ += model.type(*segment.input).bytes() / segments_;
    saved_bytes_ += saved;
    most_saved_bytes_ = std::max(most_saved_bytes_, saved);
    all_seconds += seconds;
    heaviest_share_ = std::max(heaviest_share_, seconds);
  }
  heaviest_share_ /= std::max(all_seconds, 1e-30);
  forward_ = std::move(forward.counts);
  backward_ = std::move(backward.counts);
}

std::vector<RoughCost> RoughCostModel::Estimate(int64_t budget) const {
  std::vector<RoughCost> roughs;
  for (Arrangement& arrangement : Arrangements(workload_)) {
    RoughCost& rough = roughs.emplace_back(std::move(arrangement));
    const double in_flight = InFlight(*workload_.options().schedule, rough.arrangement, 0);
    for (bool splits_weights : {false, true}) Consider(splits_weights, in_flight, budget, rough);
  }
  return roughs;
}

void RoughCostModel::Consider(bool splits_weights, double in_flight, int64_t budget,
                              RoughCost& rough) const {
  const auto& [mesh, meshes, interleave, micro_batches] = rough.arrangement;
  const Timing timing = workload_.TimingOn(mesh);
  const int64_t parts = DevicesOf(mesh) * micro_batches;
  const double own_segments = segments_ / meshes, boundary = boundary_bytes_ / parts;

  // An axis that does not split rows gathers and scatters activations around each segment: all of
  // them if it splits weights, and else about the keys and values of a split sequence.
  Axes gradient_axes;
  double exchange = 0;
  int64_t rows = workload_.whole().rows.count / micro_batches;
  for (int axis = 0; axis < mesh.size(); ++axis) {
    const bool is_tensor = splits_weights && axis + 1 == mesh.size();
    if (!is_tensor && mesh[axis] > 1) gradient_axes.push_back(axis);
    if (!is_tensor && rows % mesh[axis] == 0) {
      rows /= mesh[axis];
    } else {
      exchange += (is_tensor ? 2 : 1) * segments_ *
                  timing.Seconds(CollectiveKind::kAllGather, {axis}, boundary * mesh[axis]);
    }
  }
  const double forward = SecondsOfPart(forward_, parts, timing) + exchange;
  const double both = forward + SecondsOfPart(backward_, parts, timing) + exchange;
  // No cut lies inside a segment, so the busiest mesh has a fraction of one more than the mean.
  const double share = meshes == 1 ? 1
                                   : std::max(1.0 / meshes + 0.3 / segments_,
                                              heaviest_share_ + (interleave - 1) / segments_);
  const double sending = meshes == 1 ? 0 : 2 * interleave * timing.SendSeconds(boundary);
  const double slots = micro_batches + (meshes - 1.0) / interleave;

  const double least_kept = in_flight * own_segments * boundary;
  const double most_kept = std::max(in_flight * saved_bytes_ / parts / meshes, least_kept + 1);
  const bool is_cast = workload_.options().precision.has_value();
  for (const Storage& storage : Storages(gradient_axes, micro_batches, meshes > 1, is_cast)) {
    Cost cost;
    for (ParameterUse use : weights_) {
      use.micro_batches = micro_batches;
      if (splits_weights) use.type.shape[0] /= mesh.back();
      cost.Add(CostOfParameter(use, {Placement(mesh.size()), storage}, false, 1,
                               workload_.options().optimizer, timing));
    }
    const double fixed = input_bytes_ / DevicesOf(mesh) +
                         own_segments * (cost.resident + cost.kept) + cost.working +
                         most_saved_bytes_ / parts;
    const double least =
        std::max(fixed + least_kept, own_segments * (cost.resident + cost.gradient + cost.update));
    rough.least_bytes = std::min(rough.least_bytes, least);
    if (least > budget) continue;
    // What is cheap to recompute goes first.
    const double dropped = std::max(fixed + most_kept - budget, 0.0) / (most_kept - least_kept);
    const double busy = slots * (share * (both + dropped * dropped * forward) + sending);
    const double exposed =
        timing.ExposedSeconds(own_segments * cost.traffic_seconds,
                              micro_batches > 1 && !storage.reduces_each ? busy / slots : busy);
    // The host makes the same calls for a micro-batch, however small that is.
    const ParameterHostWork groups = HostWorkOfParameters(weights_, storage, {}, mesh);
    const HostWork host = host_ * share + (groups.forward + groups.backward) * own_segments +
                          HostWorkOfPipelineStage() * (meshes > 1 ? interleave : 0);
    rough.seconds = std::min(rough.seconds, std::max(busy + own_segments * cost.seconds + exposed,
                                                     slots * host.SecondsOn(timing.device())));
  }
}

}  // namespace meshplan
