// The forward pass of a replay. Where the client calls FSDP2, this emits an event.

#ifndef MESHPLAN_CORE_TORCH_REPLAY_FORWARD_H_
#define MESHPLAN_CORE_TORCH_REPLAY_FORWARD_H_

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/container/node_hash_map.h"
#include "core/program/program.h"
#include "core/torch/fake/simulator.h"
#include "core/torch/ops/interpreter.h"
#include "core/torch/ops/torch_types.h"
#include "core/torch/replay/checkpoint.h"
#include "core/torch/replay/deferred.h"
#include "core/torch/replay/offload.h"
#include "core/torch/replay/recorder.h"
#include "core/torch/replay/repeats.h"

namespace meshplan {

using NamedTensors = absl::flat_hash_map<std::string_view, at::Tensor>;

// Runs a program's segments and regions: in forward, and again when backward asks for it. So it
// must last until backward has ended, and a stage's backward must come before the next stage. It
// refers to its arguments, and its methods throw.
class ForwardPass {
 public:
  ForwardPass(const Program& program, NamedTensors parameters, FakeDevice& device,
              Simulator& simulator, Recorder& recorder, DeferredGradients& deferred);

  // Adds its outputs to the program's inputs.
  void RunPrologue(NamedTensors& values);

  // Turns the values of the whole batch, and what the stage has received, into those that its
  // segments read in one micro-batch.
  void StartStage(int index, NamedTensors& values, absl::Span<const std::string> results);

  // Goes on from there. Returns the values named by `results`, of which only the first has a
  // gradient.
  Tensors RunStage(int index, absl::Span<const Repeats::Run> runs, NamedTensors values,
                   absl::Span<const std::string> results);

 private:
  // What a run of segments is a part of.
  struct Context {
    bool again = false;  // A recomputation.
    std::shared_ptr<KeptResults> kept;
  };

  // `regions` starts with the first one that can lie in the range.
  void RunRange(int begin, int end, absl::Span<const Region> regions, const Context& context,
                NamedTensors& values);
  void RunRegion(absl::Span<const Region> regions, Context context, NamedTensors& values);
  Tensors RunSegment(const Segment& segment, const Context& context, const NamedTensors& values);
  Tensors RunGraph(const Segment& segment, const Context& context, const Tensors& inputs);

  // FSDP2's hooks. The first replaces those of `inputs` whose gradients will start the reduction.
  void EnterGroup(int group, absl::Span<at::Tensor* const> inputs);
  void LeaveGroup(int group, absl::Span<at::Tensor> outputs);
  // Replaces those of `outputs` that are views of the group's parameters.
  void CopyViews(int group, absl::Span<at::Tensor> outputs) const;

  void FindReaders(const Stage& stage, absl::Span<const std::string> results);
  void TakeMicroBatch(const Stage& stage, NamedTensors& values) const;

  // Stores what the segments up to before `end` made, and drops what no later one reads.
  void Advance(absl::Span<const std::string> inputs, absl::Span<const std::string> outputs,
               const Tensors& results, int end, NamedTensors& values) const;
  bool IsReadFrom(std::string_view name, int segment) const;
  Tensors LookUp(absl::Span<const std::string> names, const NamedTensors& values) const;

  // The values that cross a region's borders.
  struct Borders {
    std::vector<std::string> inputs, outputs;
    absl::flat_hash_set<std::string_view> written;
  };
  Borders BordersOf(const Region& region) const;

  const Program& program_;
  const NamedTensors parameters_;
  FakeDevice& device_;
  Simulator& simulator_;
  Recorder& recorder_;
  DeferredGradients& deferred_;
  std::vector<Interpreter> interpreters_;  // By graph.
  std::vector<std::vector<int>> written_;  // By graph: the indices of the inputs that it writes.
  absl::node_hash_map<const Region*, Borders> borders_;
  absl::flat_hash_map<std::string_view, int> last_reader_;  // In the present stage.
  NamedTensors unread_;  // Those of skipped segments, whose twins show when they would be freed.
  Storages resident_;
  Offloader offloader_{device_, resident_, program_.overlaps_offload};
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_TORCH_REPLAY_FORWARD_H_
