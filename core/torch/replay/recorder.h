// Writes the events of a replay, which core/memory/pass_events.h describes.

#ifndef MESHPLAN_CORE_TORCH_REPLAY_RECORDER_H_
#define MESHPLAN_CORE_TORCH_REPLAY_RECORDER_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "core/memory/pass_events.h"
#include "core/torch/fake/fake_device.h"
#include "core/torch/fake/storage_numbers.h"
#include "core/torch/ops/autograd.h"

namespace meshplan {

// Follows the passes of a replay. It gives the device's work to the part of the step that is
// running, and cuts the course of its memory into spans.
class Recorder {
 public:
  // Without `by_node`, it leaves out the recording's nodes. It refers to its arguments.
  Recorder(FakeDevice& device, Recording& recording, bool by_node)
      : device_(device), recording_(recording), by_node_(by_node) {}
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  ~Recorder() { Unwatch(); }

  Replay& replay() { return recording_.replay; }

  // From now on, bytes count from those that are live.
  void StartMicroBatch(int first_segment);
  void StartForward(int segment);
  // Of a segment's nodes, by origin. Only those of a program without regions are recorded.
  void BeforeNode(NodeId origin);
  bool is_in_node() const { return node_.has_value(); }
  void Use(const at::Tensor& tensor);
  void FinishForward();
  void BeforeFunction(std::optional<uint64_t> function);  // For `RunBackward`.
  void StartWeights(int segment);                         // For a gradient that it has deferred.

  // Ends the present span.
  void EndSpan(const PassEvent& event = {});
  // Ends a pass, and returns its spans.
  std::vector<PassSpan> TakeSpans();

  // The segment whose forward or backward is running.
  SegmentReplay& segment();

  // A storage that the segments do not make.
  void Ignore(const at::Tensor& tensor);

 private:
  void Watch();
  void Unwatch();
  void FinishNode();
  void Note(const at::Tensor& tensor, std::vector<StorageId>& list);

  FakeDevice& device_;
  Recording& recording_;
  const bool by_node_;

  MemoryByKind base_;
  std::vector<PassSpan> spans_;
  PassSpan span_;  // The present one.

  // The sequence numbers at which each segment and each node of the micro-batch began.
  std::vector<std::pair<uint64_t, int>> segment_starts_, node_starts_;

  StorageNumbers storages_{recording_.storage_bytes};
  StorageId first_storage_ = 0;  // That the segments make.
  std::optional<NodeId> node_;
  size_t first_kernel_ = 0, first_transfer_ = 0;  // Of that node, in its segment's work.
  bool changes_results_ = false;
  std::optional<SavedTensorHooks> hooks_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_TORCH_REPLAY_RECORDER_H_
