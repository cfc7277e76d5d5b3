#include "core/analysis/replay/recorder.h"

#include <ATen/core/ivalue.h>

#include <algorithm>

#include "core/analysis/checked.h"

namespace meshplan {

Recorder::Recorder(FakeDevice& device, size_t segments, bool by_node)
    : device_(device), by_node_(by_node) {
  replay().segments.resize(segments);
}

// Ends a span of time, and says where the peak of the next one goes.
void Recorder::Switch(MemoryByKind* peak, int64_t* node_peak) {
  const MemoryByKind found = device_.memory().TakePeak();
  for (MemoryByKind* each : {&replay().peak, peak_}) {
    if (each != nullptr && found.total() > each->total()) *each = found;
  }
  if (node_peak_ != nullptr) *node_peak_ = std::max(*node_peak_, found.total());
  peak_ = peak;
  node_peak_ = node_peak;
}

void Recorder::StartPrologue() {
  segment_ = &replay().prologue;
  Switch(&segment_->forward_peak, nullptr);
  device_.set_work(&segment_->forward);
}

void Recorder::StartForward(size_t segment) {
  FinishNode();
  if (segment == 0 && by_node_) Watch();
  segment_ = &replay().segments[segment];
  segment_starts_.push_back(NextSequenceNumber());
  Switch(&segment_->forward_peak, nullptr);
  device_.set_work(&segment_->forward);
}

void Recorder::Ignore(const at::Tensor& tensor) {
  if (by_node_) first_storage_ = std::max(first_storage_, storages_.Of(tensor) + 1);
}

void Recorder::Watch() {
  hooks_.emplace([this](const at::Tensor& tensor) {
    Recording::Node& node = recording_.nodes[*node_];
    Note(tensor, node.saved);
    node.saving_kernels = segment_->forward.kernels.size() - first_kernel_;
    return SavedTensorHooks::Keep(tensor);
  });
  device_.set_interceptor([this](FakeDevice::Stack& stack, absl::FunctionRef<void()> run) {
    run();
    for (const c10::IValue& result : stack) {
      if (result.isTensor()) Note(result.toTensor(), recording_.nodes[*node_].results);
    }
  });
  device_.set_write_watcher([this](const at::Tensor& tensor) {
    std::vector<StorageId> written;
    Note(tensor, written);
    const std::vector<StorageId>& results = recording_.nodes[*node_].results;
    changes_results_ |= std::ranges::find_first_of(results, written) != results.end();
  });
}

void Recorder::Unwatch() {
  hooks_.reset();
  device_.set_interceptor(nullptr);
  device_.set_write_watcher(nullptr);
}

void Recorder::Note(const at::Tensor& tensor, std::vector<StorageId>& list) {
  if (!tensor.defined() || !tensor.has_storage()) return;
  const StorageId storage = storages_.Of(tensor);
  if (storage >= first_storage_ && std::ranges::count(list, storage) == 0) list.push_back(storage);
}

void Recorder::BeforeNode(NodeId origin) {
  if (!hooks_ || node_ == origin) return;
  FinishNode();
  node_ = origin;
  node_starts_.emplace_back(NextSequenceNumber(), origin);
  recording_.nodes.resize(origin + 1);
  Recording::Node& node = recording_.nodes[origin];
  Switch(peak_, &node.forward_peak);
  node.forward_start = device_.memory().live_bytes();
  first_kernel_ = segment_->forward.kernels.size();
  first_transfer_ = segment_->forward.transfers.size();
}

void Recorder::Use(const at::Tensor& tensor) {
  if (node_) Note(tensor, recording_.nodes[*node_].used);
}

void Recorder::FinishNode() {
  if (!node_) return;
  Switch(peak_, nullptr);
  Recording::Node& node = recording_.nodes[*std::exchange(node_, std::nullopt)];
  const auto& [kernels, transfers] = segment_->forward;
  node.forward = {{kernels.begin() + first_kernel_, kernels.end()},
                  {transfers.begin() + first_transfer_, transfers.end()}};
  if (std::exchange(changes_results_, false)) node.results.clear();
}

void Recorder::FinishForward() {
  FinishNode();
  Unwatch();
  device_.set_work(nullptr);
}

void Recorder::BeforeFunction(std::optional<uint64_t> function) {
  if (!function) return;  // Storing a gradient is work of the node that computed it.
  const auto segments = std::ranges::upper_bound(segment_starts_, *function);
  segment_ = segments == segment_starts_.begin()
                 ? &replay().prologue
                 : &replay().segments[segments - segment_starts_.begin() - 1];
  const auto nodes =
      std::ranges::upper_bound(node_starts_, *function, {}, &std::pair<uint64_t, NodeId>::first);
  Recording::Node* node =
      nodes == node_starts_.begin() ? nullptr : &recording_.nodes[nodes[-1].second];
  Switch(&segment_->backward_peak, node != nullptr ? &node->backward_peak : nullptr);
  if (node != nullptr && node->backward_start == 0) {
    node->backward_start = device_.memory().live_bytes();
  }
  device_.set_work(&segment_->backward);
}

void Recorder::StartUpdate() { Switch(&replay().update_peak, nullptr); }

Recording Recorder::Finish(int64_t state_bytes) && {
  Switch(nullptr, nullptr);
  CheckedSum(replay().peak.total(), state_bytes);
  std::vector peaks = {&replay().peak, &replay().update_peak, &replay().prologue.forward_peak,
                       &replay().prologue.backward_peak};
  for (SegmentReplay& segment : replay().segments) {
    peaks.insert(peaks.end(), {&segment.forward_peak, &segment.backward_peak});
  }
  for (MemoryByKind* peak : peaks) {
    if (peak->total() > 0) peak->optimizer_bytes += state_bytes;
  }
  for (Recording::Node& node : recording_.nodes) {
    for (int64_t* bytes :
         {&node.forward_start, &node.forward_peak, &node.backward_start, &node.backward_peak}) {
      if (*bytes > 0) *bytes += state_bytes;
    }
  }
  return std::move(recording_);
}

}  // namespace meshplan
