#include "core/memory/job_events.h"

#include <map>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/types/span.h"
#include "core/memory/memory.h"
#include "core/memory/optimizer.h"

namespace meshplan {
namespace {

// The first step leaves the optimizer's state wherever there was room, and the second makes the
// pools grow around it. All later ones are alike.
constexpr int kDistinctSteps = 3;
// In a pipeline, micro-batches in flight shift one another's blocks, so the holes never quite
// repeat. After so many rounds through its meshes they have all but stopped growing.
constexpr int kPipelineRounds = 16;

// Plays the blocks of one step of a mesh, for each of its micro-batches.
class StepPlayer {
 public:
  StepPlayer(const StepTimeline& timeline, ParameterMemory& parameters, Memory& memory)
      : timeline_(timeline), parameters_(parameters), memory_(memory) {
    Play(timeline.prologue_blocks, prologue_);
  }

  void Act(const Action& action) {
    if (action.is_pass()) return RunPass(action);
    if (action.is_receive()) {  // A pass first allocates what it receives.
      const PassTimeline& pass = timeline_.stages[action.stage].of(action);
      if (pass.received_bytes == 0) return;
      Play({pass.spans.front().blocks.data(), 1}, in_flight_[{action.stage, action.micro_batch}]);
    } else if (action.kind == Action::kExchange) {
      sending_ = std::exchange(queued_, {});
    } else if (action.kind == Action::kWait) {
      sending_.clear();
    } else {
      parameters_.GatherOrReduce(action);
    }
  }

  // The outputs last until the next step begins.
  std::vector<Memory::Block> Finish() && { return std::move(outputs_); }

 private:
  using Blocks = absl::flat_hash_map<BlockId, Memory::Block>;  // By their number in the timeline.

  void RunPass(const Action& action) {
    const StageTimeline& stage = timeline_.stages[action.stage];
    const PassTimeline& pass = stage.of(action);
    if (pass.spans.empty()) return;
    Blocks& blocks = in_flight_[{action.stage, action.micro_batch}];
    for (const PassSpan& span : pass.spans) {
      if (span.event.kind == PassEvent::kGradient) {
        PlayGradient(span, action.stage, blocks);
      } else if (pass.sent_bytes > 0 && &span == &pass.spans.back()) {
        queued_.push_back(PlayAndKeepLast(span.blocks, blocks));
      } else {
        Play(span.blocks, blocks);
        parameters_.Handle(span.event, action);
      }
    }
    if (&pass == &stage.last_pass()) in_flight_.erase({action.stage, action.micro_batch});
    if (!action.is_backward() && action.is_first())
      outputs_.push_back(memory_.Allocate(stage.output_bytes));
  }

  void Play(absl::Span<const MemoryEvent> events, Blocks& blocks) {
    for (const MemoryEvent& event : events) {
      if (event.is_free) {
        if (blocks.erase(event.block) == 0) prologue_.erase(event.block);
      } else if (Memory::Block& block = blocks[event.block]; !block) {
        block = memory_.Allocate(event.bytes);
      }
    }
  }

  // If the last event frees a block, it returns that instead.
  Memory::Block PlayAndKeepLast(absl::Span<const MemoryEvent> events, Blocks& blocks) {
    const bool ends_in_free = !events.empty() && events.back().is_free;
    Play(events.first(events.size() - ends_in_free), blocks);
    return ends_in_free ? std::move(blocks[events.back().block]) : Memory::Block();
  }

  // The span is autograd's storing of a gradient, which it may first copy. It ends by freeing that
  // gradient, unless other tensors share its storage.
  void PlayGradient(const PassSpan& span, int stage, Blocks& blocks) {
    const int parameter = span.event.index;
    Memory::Block computed;
    if (parameters_.StoresGradient(stage, parameter)) {
      computed = PlayAndKeepLast(span.blocks, blocks);
    } else {  // It makes no copy to add or cast one.
      for (const MemoryEvent& event : span.blocks) {
        if (auto freed = blocks.extract(event.block)) computed = std::move(freed.mapped());
      }
    }
    parameters_.TakeGradient(stage, parameter, [&] {
      return computed ? std::move(computed) : memory_.Allocate(span.event.bytes);
    });
  }

  const StepTimeline& timeline_;
  ParameterMemory& parameters_;
  Memory& memory_;
  Blocks prologue_;
  std::map<std::pair<int, int>, Blocks> in_flight_;  // By stage and micro-batch.
  std::vector<Memory::Block> queued_, sending_;      // For the next exchange, and in the last.
  std::vector<Memory::Block> outputs_;
};

}  // namespace

void PlayJob(const Program& program, const StepTimeline& timeline, int mesh,
             const StoredParameters& stored, Optimizer optimizer, DeviceType device,
             CachingAllocator& allocator) {
  Memory memory;
  memory.ListEvents();
  ParameterMemory parameters(program, timeline, mesh, stored, device, memory);
  OptimizerMemory state = parameters.MakeOptimizer(optimizer);
  std::vector<Memory::Block> lasting, outputs;
  if (!program.idle_bytes.empty()) lasting.push_back(memory.Allocate(program.idle_bytes[mesh]));
  for (const MemoryEvent& event : timeline.lasting_blocks)
    lasting.push_back(memory.Allocate(event.bytes));

  const int meshes = program.schedule.meshes;
  const Actions actions =
      Shortened(program.schedule.actions[mesh], meshes == 1 ? 0 : kPipelineRounds * meshes);
  for (int step = 0; step < kDistinctSteps; ++step) {
    for (int run = 0; run < (program.starts_with_gradients ? 2 : 1); ++run) {
      outputs.clear();
      StepPlayer player(timeline, parameters, memory);
      for (const Action& action : actions) {
        player.Act(action);
        allocator.Play(memory.TakeEvents());
      }
      outputs = std::move(player).Finish();
    }
    state.Step();
    parameters.DropGradients();
  }
  allocator.Play(memory.TakeEvents());
}

}  // namespace meshplan
