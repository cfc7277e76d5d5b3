#include "core/planner/space/arrangements.h"

#include <algorithm>
#include <functional>
#include <iterator>
#include <numeric>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "core/base/tuning.h"
#include "core/planner/cost/useful_work.h"
#include "core/program/schedules.h"

namespace meshplan {
namespace {

// Each mesh of a pipeline would update its own copy of them.
bool SharesStatistics(const Model& model) {
  absl::flat_hash_map<ValueId, const Partition::Segment*> updaters;
  for (const Partition::Segment& segment : model.partition.segments) {
    for (NodeId id : segment.nodes) {
      const Node& node = model.graph.nodes[id];
      if (!UpdatesStatistics(node)) continue;
      const ValueId mean = std::get<Argument::Value>(node.Find("running_mean")->data).id;
      if (updaters.try_emplace(mean, &segment).first->second != &segment) return true;
    }
  }
  return false;
}

std::vector<int> Divisors(int64_t number, int limit) {
  std::vector<int> divisors;
  for (int divisor = 1; divisor <= std::min<int64_t>(number, limit); ++divisor) {
    if (number % divisor == 0) divisors.push_back(divisor);
  }
  return divisors;
}

std::vector<Mesh> MeshesOf(int devices, int devices_per_node, int64_t experts) {
  std::vector<Mesh> meshes = {{devices}};
  for (int inner = std::min(devices_per_node, devices / 2); inner > 1; --inner) {
    if (devices_per_node % inner == 0 && devices % inner == 0)
      meshes.push_back({devices / inner, inner});
  }
  for (int inner : Divisors(experts > 0 ? std::gcd(experts, devices) : 1, devices / 2)) {
    if (inner > devices_per_node && inner % devices_per_node == 0)
      meshes.push_back({devices / inner, inner});
  }
  return meshes;
}

std::vector<int> MicroBatchCounts(const Workload& workload) {
  if (workload.micro_batches() > 0) return {workload.micro_batches()};
  const Rows& rows = workload.whole().rows;
  const bool may_accumulate =
      workload.options().per_micro_batch || !(rows.interaction || rows.router);
  return Divisors(may_accumulate ? rows.max_parts : 1, kTuning.max_micro_batches);
}

int MostMeshes(const PlanOptions& options) {
  const auto offloads = [](const Pin& pin) { return pin.offload == true; };
  return options.mesh.empty() && absl::c_none_of(options.pins, offloads) ? kTuning.max_meshes : 1;
}

// With equal rows, and with unequal ones if those suit its devices.
void AddArrangement(const Workload& workload, Arrangement arrangement,
                    std::vector<Arrangement>& arrangements) {
  arrangements.push_back(arrangement);
  arrangement.row_shares = workload.RowSharesFor(arrangement);
  if (!arrangement.row_shares.empty()) arrangements.push_back(std::move(arrangement));
}

}  // namespace

double InFlight(const PipelineSchedule& schedule, const Arrangement& arrangement, int mesh) {
  // A long list would take too long. A schedule that holds all of a short one holds all of any.
  const int meshes = arrangement.meshes, count = std::min(arrangement.micro_batches, 2 * meshes);
  const Actions actions =
      ActionsOf(schedule, {meshes, meshes * arrangement.interleave, count}, mesh);
  const double in_flight = 1.0 * MostInFlight(actions) / arrangement.interleave;
  return in_flight < count ? in_flight : arrangement.micro_batches;
}

std::string_view PipelineObstacle(const Workload& workload, const Arrangement& arrangement,
                                  const PipelineSchedule* schedule) {
  if (schedule == nullptr) schedule = &workload.options().first_schedule();
  const Model& model = workload.whole().model;
  const auto& [mesh, meshes, interleave, micro_batches, row_shares] = arrangement;
  const std::vector<Partition::Segment>& segments = model.partition.segments;
  if (meshes == 1) return interleave == 1 ? "" : "only a pipeline can be interleaved";
  if (int64_t{meshes} * interleave > model.partition.stage_starts.size())
    return "it has too few layers for the stages";
  if (micro_batches > 1 && micro_batches < meshes)
    return "a pipeline needs a micro-batch for each mesh";
  if (micro_batches > 1 && interleave > 1 && micro_batches % meshes != 0) {
    return "interleaving needs the same number of micro-batches for each mesh";
  }
  if (interleave > 1 && !schedule->interleaves) return "the schedule takes one stage on each mesh";
  if (schedule->folds && interleave != 2) return "the schedule takes two stages on each mesh";
  for (const Partition::Segment& segment : absl::MakeSpan(segments).first(segments.size() - 1)) {
    if (!model.type(segment.output).dtype.is_differentiable())
      return "a layer's result is not floating-point";
    const auto is_tied = [&](ValueId parameter) { return model.partition.tied[parameter]; };
    if (schedule->folds && absl::c_any_of(segment.parameters, is_tied))
      return "the schedule's stages cannot share weights";
    if (interleave > 1 && segment.input && absl::c_any_of(segment.parameters, is_tied)) {
      return "interleaved stages cannot share weights, except the first and the last";
    }
  }
  const auto counts = [&](NodeId id) { return model.graph.nodes[id].op == kCountOp; };
  if (absl::c_any_of(model.partition.searched_nodes, counts)) {
    return "a size depends on its parameters, and other stages would not know it";
  }
  return SharesStatistics(model) ? "its layers share the running statistics of a norm" : "";
}

std::vector<Arrangement> Arrangements(const Workload& workload) {
  const PlanOptions& options = workload.options();
  const std::optional<Residence>& residence = options.residence;
  if (!residence) return ArrangementsOn(workload, static_cast<int>(options.cluster.devices()));
  std::vector<Arrangement> arrangements;
  for (int count : MicroBatchCounts(workload)) {
    const Arrangement only{options.mesh, residence->meshes, residence->interleave, count};
    if (PipelineObstacle(workload, only).empty()) AddArrangement(workload, only, arrangements);
  }
  return arrangements;
}

std::vector<Arrangement> ArrangementsOn(const Workload& workload, int devices) {
  std::vector<Arrangement> arrangements;
  for (int meshes : Divisors(devices, MostMeshes(workload.options()))) {
    absl::c_move(Arrangements(workload, {meshes, devices / meshes}),
                 std::back_inserter(arrangements));
  }
  return arrangements;
}

std::vector<Division> SmallerDivisions(const Workload& workload) {
  const PlanOptions& options = workload.options();
  if (!options.mesh.empty() || options.target) return {};
  const int64_t all = options.cluster.devices(), node = options.cluster.devices_per_node;
  const int64_t tokens = std::max(TokensOf(workload.whole().model), workload.whole().rows.count);
  std::vector<Division> divisions;
  for (int devices : Divisors(tokens * node, static_cast<int>(all))) {
    for (int meshes = 1; meshes <= MostMeshes(options) && int64_t{meshes} * devices < all;
         ++meshes) {
      if (int64_t{meshes} * devices % node == 0 && (devices % node == 0 || node % devices == 0)) {
        divisions.push_back({meshes, devices});
      }
    }
  }
  std::ranges::stable_sort(divisions, std::greater(),
                           [](const Division& x) { return x.meshes * x.devices; });
  return divisions;
}

std::vector<Arrangement> Arrangements(const Workload& workload, const Division& division) {
  const PlanOptions& options = workload.options();
  const int meshes = division.meshes;
  const int least = meshes > 1 && options.first_schedule().folds ? 2 : 1;
  if (!PipelineObstacle(workload, {{}, meshes, least, meshes}).empty()) return {};
  const std::vector<Mesh> shapes =
      options.mesh.empty() ? MeshesOf(division.devices, options.cluster.devices_per_node,
                                      ExpertCount(workload.whole().model))
                           : std::vector{options.mesh};
  std::vector<int> interleaves;
  for (int interleave = 1; interleave <= kTuning.max_interleave; ++interleave) {
    if (PipelineObstacle(workload, {{}, meshes, interleave, meshes}).empty())
      interleaves.push_back(interleave);
  }
  std::vector<Arrangement> arrangements;
  for (int micro_batches : MicroBatchCounts(workload)) {
    if (micro_batches < meshes) continue;  // The meshes would only wait for each other.
    for (int interleave : interleaves) {
      if (interleave > 1 && micro_batches % meshes != 0) break;
      for (const Mesh& mesh : shapes)
        AddArrangement(workload, {mesh, meshes, interleave, micro_batches}, arrangements);
    }
  }
  return arrangements;
}

}  // namespace meshplan
