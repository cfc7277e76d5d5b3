// What replay emits. LibTorch runs one micro-batch through each stage, and these structs hold the
// events of its forward and its backward in the host's order. The other files of this folder play
// them once for each of a mesh's actions, so more micro-batches cost no more of LibTorch's time.
//
// The allocations between two moments that concern parameters are folded into a span, with its
// peak. A span lists them one by one only on request, since only the model of the caching allocator
// needs that.

#ifndef MESHPLAN_CORE_MEMORY_PASS_EVENTS_H_
#define MESHPLAN_CORE_MEMORY_PASS_EVENTS_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "core/memory/memory_event.h"
#include "core/program/actions.h"
#include "core/runner/replay.h"

namespace meshplan {

// A moment of a pass at which parameters or their gradients may change the memory. What it does
// depends on the micro-batch, so it is only noted while the pass runs.
struct PassEvent {
  enum Kind {
    kNone,
    // FSDP2's hooks for a group, and what a recomputation does in their place.
    kPreForward,
    kPostForward,
    kPreBackward,
    kPostBackward,
    kRegather,
    kRelease,
    kCast,      // A group without axes is read.
    kSetAside,  // A group has got a deferred gradient.
    // The end of a pass.
    kFinishForward,
    kFinishBackward,
    kSkipBackward,  // Nothing in the stage needs a gradient.
    // Autograd hands over a parameter's gradient of `bytes`, which the pass then no longer counts.
    kGradient,
  };

  Kind kind = kNone;
  int index = 0;  // Of the group or parameter.
  int64_t bytes = 0;

  bool names_group() const { return kPreForward <= kind && kind <= kSetAside; }
};

// The time up to an event. Its bytes are relative to those before the micro-batch's forward.
struct PassSpan {
  static constexpr int kPrologue = -1;

  std::optional<int> segment;
  std::optional<NodeId> node;  // Only in a recording.
  MemoryByKind peak, end;
  PassEvent event;
  std::vector<MemoryEvent> blocks;  // Only where the replay was asked for them.
};

struct PassTimeline {
  int64_t received_bytes = 0;  // From another mesh. Its spans count them too.
  int64_t sent_bytes = 0;      // What its last span frees last, and the send keeps for longer.
  std::vector<PassSpan> spans;
};

// What any one micro-batch allocates in a stage, leaving out parameters and their gradients.
struct StageTimeline {
  PassTimeline forward, backward;
  PassTimeline weights;      // It has no spans if backward defers nothing.
  int64_t output_bytes = 0;  // Of the step's outputs that it computes, for the whole batch.
  int64_t host_bytes = 0;    // What it holds there between the passes.

  const PassTimeline& last_pass() const { return weights.spans.empty() ? backward : weights; }
  // The pass that an action runs, or receives for.
  const PassTimeline& of(const Action& action) const {
    return action.kind == Action::kBackwardWeights ? weights
           : action.is_backward()                  ? backward
                                                   : forward;
  }
};

// What a program's prologue and each of its stages did when they ran once.
struct StepTimeline {
  // With what lasts from step to step, but for parameters: the inputs and libraries' workspaces.
  MemoryByKind prologue_peak, after_prologue;
  std::vector<MemoryEvent> lasting_blocks, prologue_blocks;  // As in a span.
  std::vector<StageTimeline> stages;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MEMORY_PASS_EVENTS_H_
