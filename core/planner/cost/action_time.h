// What each action of a step takes by itself, on the host and on the device's streams. It adds what
// the replay leaves out: the parameters' traffic and copies, offload and the optimizer.
//
// A pass is a run of spans, one for each segment. FSDP2 gathers a segment's parameters beside the
// segment before, or as many before as the program prefetches, and reduces their gradients beside
// the one after:
//
//     forward     compute  .  a  b  c       backward     compute  .  c  b  a  .
//                 gather   a  b  c  .                    gather   c  b  a  .  .
//                                                        reduce   .  .  c  b  a

#ifndef MESHPLAN_CORE_PLANNER_COST_ACTION_TIME_H_
#define MESHPLAN_CORE_PLANNER_COST_ACTION_TIME_H_

#include <map>
#include <optional>
#include <tuple>
#include <vector>

#include "core/cluster/timing.h"
#include "core/plan/plan.h"
#include "core/planner/cost/host_time.h"
#include "core/program/program.h"

namespace meshplan {

struct TimedSpan {
  std::optional<int> segment;
  HostWork host;
  double host_seconds = 0;
  TimeByKind device;  // On the compute stream, with as much of the traffic beside it as shows.
  double gather_seconds = 0, reduce_seconds = 0;  // That traffic.
};

struct TimedAction {
  std::vector<TimedSpan> spans;
  // Of all spans.
  HostWork host;
  TimeByKind device;
  Clocks clocks;

  void Add(const TimedSpan& span);
};

// All that a schedule's time depends on.
struct TimedActions {
  // Micro-batches differ only in being the first or the last.
  using Key = std::tuple<int, Action::Kind, bool, bool>;
  static Key KeyOf(const Action& action);

  std::map<Key, TimedAction> actions;           // The passes, gathers and reductions.
  std::vector<TimedAction> prologues, updates;  // By mesh.
  std::vector<double> send_seconds;  // By stage: of the value that enters it, or of its gradient.
};

TimedActions TimeActions(const Program& program, const Replay& replay, Optimizer optimizer,
                         const Timing& timing);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_COST_ACTION_TIME_H_
