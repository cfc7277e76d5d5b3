#include "core/planner/cost/action_time.h"

#include <algorithm>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"

namespace meshplan {
namespace {

// A parameter without a group is cast by its segments, whose kernels include that.
std::pair<ParameterUse, ParameterOption> UseIn(const Program& program, int index,
                                               const ParameterGroup* group) {
  const auto& [name, input, placement, on_host, gathers_fp8] = program.parameters[index];
  const ParameterGroup none{.storage = {.on_host = on_host}};
  const ParameterGroup& own = group != nullptr ? *group : none;
  const DType computed = own.compute_dtype.value_or(input.type.dtype);
  return {{{computed, input.type.shape},
           input.type.dtype,
           own.reduce_dtype.value_or(computed),
           input.requires_grad,
           program.schedule.micro_batches,
           input.is_hidden_matrix,
           program.starts_with_gradients,
           gathers_fp8},
          {placement, own.storage}};
}

// Parameters that are stored alike: a group, or one that has none.
struct Unit {
  Storage storage;
  std::vector<ParameterUse> members;
  ParameterTime time;
};

// What some units do in one action.
struct UnitWork {
  HostWork host;
  double gather_seconds = 0, reduce_seconds = 0, copy_seconds = 0;
  double adding_seconds = 0;  // Of gradients that have no group.
};

// A parameter's readers: for each mesh that stores it, the first segment.
using Readers = absl::flat_hash_map<std::string_view, std::map<int, int>>;

// Times the actions of one mesh.
class MeshTimer {
 public:
  MeshTimer(const Program& program, const Replay& replay, const Readers& readers, int mesh,
            Optimizer optimizer, Timing timing)
      : program_(program), replay_(replay), timing_(std::move(timing)) {
    for (int stage : program.StagesOf(mesh)) {
      const Stage& own = program.stages[stage];
      shared_[stage] = UnitsOf(own.shared_groups);
      for (int at = own.begin; at < own.end; ++at) segments_[at] = TimeSegment(at);
    }
    AddParameters(readers, mesh, optimizer);
  }

  TimedAction Prologue() const {
    const Work& work = replay_.prologue.forward;
    TimedAction timed;
    Add({.host = HostWorkOf(work), .device = TimeOf(work)}, timed);
    return timed;
  }

  TimedAction Update() const {
    TimedAction timed;
    Add(update_, timed);
    return timed;
  }

  TimedAction Time(const Action& action) const {
    const Stage& stage = program_.stages[action.stage];
    std::vector<int> order;
    for (int at = stage.begin; at < stage.end; ++at) order.push_back(at);
    if (action.is_backward()) std::ranges::reverse(order);
    TimedAction timed;
    if (action.kind == Action::kBackwardWeights) {
      for (int at : order) Add(segments_.at(at).weights, timed);
      return timed;
    }

    std::vector<TimedSpan> spans = {Opening(action)};
    std::vector<UnitWork> works = {WorkOf(shared_.at(action.stage), action)};
    for (int at : order) {
      const SegmentTime& own = segments_.at(at);
      spans.push_back(!action.is_pass()      ? TimedSpan{.segment = at}
                      : action.is_backward() ? own.backward
                                             : own.forward);
      works.push_back(WorkOf(own.units, action));
    }
    spans.emplace_back();
    spans.front().gather_seconds = works.front().gather_seconds;
    spans.back().reduce_seconds = works.front().reduce_seconds;
    for (size_t i = 1; i < works.size(); ++i)
      spans[i + 1].reduce_seconds += works[i].reduce_seconds;
    for (size_t i = 1; i < works.size(); ++i)
      Prefetch(works[i].gather_seconds, absl::MakeSpan(spans).first(i));
    works.emplace_back();
    for (size_t i = 0; i < spans.size(); ++i) {
      TimedSpan& span = spans[i];
      span.device.parameter_traffic_seconds =
          works[i].copy_seconds +
          timing_.ExposedSeconds(span.gather_seconds + span.reduce_seconds, span.device.total());
      span.device.compute_seconds += works[i].adding_seconds;
      span.host += works[i].host;
      if (action.is_pass() && span.segment) AddOffload(span);
      Add(span, timed);
    }
    return timed;
  }

  // Of the value that enters a stage.
  double SendSeconds(int stage) const {
    if (stage == 0) return 0;
    const std::optional<Program::Received> received = program_.ReceivedBy(stage);
    const double bytes = received ? received->type.bytes() : 0;
    const bool is_copied = program_.MeshOf(stage - 1) == program_.MeshOf(stage);
    return is_copied ? timing_.MemorySeconds(2 * bytes) : timing_.SendSeconds(bytes);
  }

 private:
  // A segment's passes without its parameters, and those.
  struct SegmentTime {
    TimedSpan forward, backward, weights;
    std::vector<Unit> units;
  };

  // A gather takes the room that other traffic has left in the spans that may prefetch it. The last
  // of the `earlier` ones waits for the rest.
  void Prefetch(double seconds, absl::Span<TimedSpan> earlier) const {
    const size_t depth = std::min<size_t>(program_.prefetch_depth, earlier.size());
    for (TimedSpan& span : earlier.last(depth).first(depth - 1)) {
      const double room = span.device.total() - span.gather_seconds - span.reduce_seconds;
      const double taken = span.segment ? std::clamp(room, 0.0, seconds) : 0;
      span.gather_seconds += taken;
      seconds -= taken;
    }
    earlier.back().gather_seconds += seconds;
  }

  void Add(TimedSpan span, TimedAction& timed) const {
    span.host_seconds = span.host.SecondsOn(timing_.device());
    timed.Add(span);
  }

  TimeByKind TimeOf(const Work& work) const {
    return {.compute_seconds = timing_.KernelSeconds(work),
            .collective_seconds = timing_.CollectiveSeconds(work),
            .offload_seconds = timing_.HostCopySeconds(work)};
  }

  SegmentTime TimeSegment(int index) const {
    const Segment& segment = program_.segments[index];
    const SegmentReplay& replay = replay_.segments[index];
    const auto span = [&](const Work& work) {
      return TimedSpan{.segment = index,
                       .host = HostWorkOf(work) + HostWorkOfDeferring(segment.deferred.size()),
                       .device = TimeOf(work)};
    };
    SegmentTime time = {span(replay.forward), span(replay.backward), span(replay.weights),
                        UnitsOf(segment.groups)};
    time.backward.host += HostWorkOfRecompute(HostWorkOf(replay.recompute), segment.keep.size());
    time.backward.device.recompute_seconds = timing_.Seconds(replay.recompute);
    for (const Unit& unit : UnitsOf(replay.regathered)) {
      time.backward.host += HostWorkOfUnit(unit, {}).regather;
      time.backward.device.recompute_seconds += unit.time.regather;
    }
    return time;
  }

  // Each group pays the latency of its messages once.
  std::vector<Unit> UnitsOf(const std::vector<int>& groups) const {
    std::vector<Unit> units;
    for (int index : groups) {
      const ParameterGroup& group = program_.groups[index];
      Unit& unit = units.emplace_back(Unit{group.storage});
      for (int member : group.parameters) {
        const auto [use, option] = UseIn(program_, member, &group);
        const ParameterTime time =
            TimeParameter(use, option, 1.0 / group.parameters.size(), timing_);
        unit.members.push_back(use);
        unit.time.each += time.each;
        unit.time.once += time.once;
        unit.time.regather += time.regather;
      }
    }
    return units;
  }

  // Adds the update, and the parameters that have no group.
  void AddParameters(const Readers& readers, int mesh, Optimizer optimizer) {
    const std::vector<const ParameterGroup*> groups = program_.GroupsByParameter();
    std::vector<TrainedShard> updated;
    for (int index = 0; index < groups.size(); ++index) {
      const auto homes = readers.find(program_.parameters[index].name);
      if (homes == readers.end() || !homes->second.contains(mesh)) continue;
      const auto [use, option] = UseIn(program_, index, groups[index]);
      if (groups[index] == nullptr) {
        Unit& unit = segments_.at(homes->second.at(mesh)).units.emplace_back();
        unit.members = {use};
        unit.time = TimeParameter(use, option, 0, timing_);
      }
      if (!use.is_trained) continue;
      const TrainedShard shard = ShardOf(use, option, program_.mesh);
      if (!option.storage.on_host) updated.push_back(shard);
      update_.device.optimizer_seconds += UpdateSeconds(use, option, optimizer, timing_);
      if (homes->second.size() > 1)
        update_.device.pipeline_seconds += timing_.SendSeconds(shard.bytes());
    }
    update_.host = HostWorkOfUpdate(updated, optimizer, DevicesOf(program_.mesh) > 1);
  }

  ParameterHostWork HostWorkOfUnit(const Unit& unit, MicroBatchPlace place) const {
    return HostWorkOfParameters(unit.members, unit.storage, place, program_.mesh);
  }

  UnitWork WorkOf(const std::vector<Unit>& units, const Action& action) const {
    UnitWork work;
    for (const Unit& unit : units) {
      const bool is_forward = action.kind == Action::kForward || action.kind == Action::kGather;
      const bool is_once = is_forward                  ? action.gathers
                           : unit.storage.reduces_each ? action.is_pass() && action.is_last
                                                       : action.reduces;
      ParameterTime::Part part = action.is_pass() ? unit.time.each : ParameterTime::Part();
      if (is_once) part += unit.time.once;
      work.gather_seconds += is_forward ? part.forward_traffic : part.backward_traffic;
      work.reduce_seconds += is_forward ? 0 : part.reduce_traffic;
      (unit.storage.needs_group() ? work.copy_seconds : work.adding_seconds) +=
          is_forward ? part.forward_copies : part.backward_copies;

      const auto host = [&](bool once) {
        const bool is_first = action.is_pass() && action.is_first();
        return is_forward ? HostWorkOfUnit(unit, {once, false}).forward
                          : HostWorkOfUnit(unit, {is_first, once}).backward;
      };
      work.host += action.is_pass() ? host(is_once) : host(is_once) - host(false);
    }
    return work;
  }

  // What a pass does before its segments.
  TimedSpan Opening(const Action& action) const {
    TimedSpan span;
    if (action.is_pass() && program_.stages.size() > 1) span.host = HostWorkOfPipelineStage() * 0.5;
    if (action.kind == Action::kForward && program_.stages[action.stage].prologue) {
      const Work& work = replay_.stage_prologues[action.stage];
      span.host += HostWorkOf(work);
      span.device.compute_seconds = timing_.KernelSeconds(work);
    }
    return span;
  }

  // Replay only counts what is offloaded, so that is spread evenly over the segments' passes.
  void AddOffload(TimedSpan& span) const {
    const double share = 0.5 / segments_.size();
    span.host += HostWorkOfOffload(share * replay_.offloaded_storages);
    const double copying =
        share * timing_.OffloadSeconds(replay_.offloaded_storages, replay_.offloaded_bytes);
    span.device.offload_seconds +=
        timing_.ExposedSeconds(copying, program_.overlaps_offload ? span.device.total() : 0);
  }

  const Program& program_;
  const Replay& replay_;
  const Timing timing_;
  std::map<int, SegmentTime> segments_;      // By index in the program.
  std::map<int, std::vector<Unit>> shared_;  // By stage.
  TimedSpan update_;
};

}  // namespace

void TimedAction::Add(const TimedSpan& span) {
  spans.push_back(span);
  host += span.host;
  device += span.device;
  clocks = clocks.Then(Clocks::Of(span.host_seconds, span.device.total()));
}

TimedActions::Key TimedActions::KeyOf(const Action& action) {
  return {action.stage, action.kind, action.is_first() && action.kind != Action::kBackwardWeights,
          action.is_last && action.kind == Action::kBackward};
}

TimedActions TimeActions(const Program& program, const Replay& replay, Optimizer optimizer,
                         const Timing& timing) {
  const int meshes = program.schedule.meshes;
  Readers readers;
  for (int stage = 0; stage < program.stages.size(); ++stage) {
    for (int index = program.stages[stage].begin; index < program.stages[stage].end; ++index) {
      for (const std::string& name : program.segments[index].inputs) {
        readers[name].try_emplace(program.MeshOf(stage), index);
      }
    }
  }
  TimedActions timed{.send_seconds = std::vector<double>(program.stages.size())};
  for (int mesh = 0; mesh < meshes; ++mesh) {
    const MeshTimer timer(program, replay, readers, mesh, optimizer, timing.OfMesh(mesh));
    timed.prologues.push_back(timer.Prologue());
    timed.updates.push_back(timer.Update());
    for (int stage : program.StagesOf(mesh)) {
      timed.send_seconds[stage] = timer.SendSeconds(stage);
    }
    for (const Action& action : program.schedule.actions[mesh]) {
      if (!action.is_pass() && !action.gathers && !action.reduces) continue;
      const auto [found, is_new] = timed.actions.try_emplace(TimedActions::KeyOf(action));
      if (is_new) found->second = timer.Time(action);
    }
  }
  return timed;
}

}  // namespace meshplan
